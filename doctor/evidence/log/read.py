"""A log as evidence: a thread may hold the reports of several people, and a server's log several runs."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from doctor.evidence.known import Evidence
from doctor.evidence.log import chat, complaints, harmless, load, machine, program, sightings, stacks, starts, unknown
from doctor.evidence.log.scan import QUOTA, Log, scan
from doctor.evidence.log.tables import cues, tables
from doctor.evidence.signs import Sign
from doctor.evidence.source import Source

# Where a post may start: a label, or a forum's line about its author.
_POST = (
    r"<BOL>\[(?:first|second|third|fourth|(?:user|post|comment|reply)\x20?\w{1,2})\]<EOL>"
    r"|<BOL>\S+\x20(?:commented|wrote|replied)(?:\x20(?:on\x20)?[\w,\x20:]{3,30})?:?<EOL>"
    r"|<BOL>\S+\x20\S{1,3}\x20comment\x20"
    r"|<BOL>(?:@[\w-]+:|-{3,5}|(?:user|reply|comment)\x20?\w{1,2}:)<EOL>"
)
_ME_TOO = (
    r"<BOL>(?:same\x20(?:here|issue|problem|error|for\x20me)|me\x20too"
    r"|I(?:\Wm|\x20am)?\x20(?:also\x20)?(?:have|get|having|getting|seeing)\x20(?:the\x20same|a\x20similar))"
)
_MOST_POSTS = 24


class Reading(Struct, frozen=True):
    reports: tuple[tuple[Evidence, ...], ...]
    """For each machine its runs, both in the order of the log. There is at least one."""
    harmless: tuple[harmless.Harmless, ...]
    ending: tuple[Source, ...]


def read_log(pieces: Iterable[str], more_signs: Sequence[Sign] = ()) -> Reading:
    signs = (*tables().sign, *more_signs)
    patterns = (*sightings.patterns(signs), *harmless.patterns(), *cues().values(), _POST, _ME_TOO, *starts.PATTERNS)
    patterns += (*unknown.TASKS.values(), *chat.PATTERNS)
    log = scan(pieces, dict.fromkeys(patterns, QUOTA) | machine.QUOTAS | program.QUOTAS | load.QUOTAS | stacks.QUOTAS)
    return Reading(_reports(log, signs), harmless.harmless_lines(log), tuple(hit.source for hit in log.ending))


def _evidence(log: Log, signs: Sequence[Sign], known: Evidence | None = None) -> Evidence:
    known = known or machine.machine_in(log)
    seen = (*sightings.sightings(log, signs, known.vendor), *complaints.complaints(log))
    stated = [each for each in seen if each.voice != "guessed"]
    run = load.with_load(program.program_in(log, stated, known.system), log, stated)
    finished, answered = bool(log[harmless.FINISHED]), bool(log[harmless.ANSWERED])
    crash, alive = stacks.faulting(log), harmless.last_alive(log)
    return replace(known, run=run, signs=seen, crash=crash, finished=finished, answered=answered, last_alive=alive)


def _runs(log: Log, signs: Sequence[Sign], as_one: Evidence | None) -> tuple[Evidence, ...]:
    """The last start of the server, the last that loaded a model, and all before those as one.

    `as_one` is the evidence of all of `log`, where that has been worked out.
    """
    cuts = starts.cuts(log)
    if not cuts:
        return (_as_run(as_one or _evidence(log, signs), log, 0),)
    whole, runs = machine.machine_in(log), []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        part = log.part(start, end)
        runs.append(_as_run(_evidence(part, signs, machine.as_started(whole, part)), part, start))
    return tuple(runs)


def _as_run(evidence: Evidence, log: Log, first_line: int) -> Evidence:
    suspects = tuple(unknown.suspects(log, evidence.signs))
    return replace(evidence, suspects=suspects, models=starts.models(log), first_line=first_line)


def _reports(log: Log, signs: Sequence[Sign]) -> tuple[tuple[Evidence, ...], ...]:
    """A post goes with those before it, as one person's follow-up does, unless it shows itself to be another's."""
    others = {hit.line for hit in log[_ME_TOO]}
    drivers = {later.line for earlier, later in pairwise(log[machine.DRIVER]) if later.value != earlier.value}
    posts = sorted(others | drivers | {hit.line for hit in log[_POST]})[:_MOST_POSTS]
    reports, first = [], 0
    so_far: Evidence | None = None
    for start, end in zip(posts, [*posts[1:], None], strict=False):
        earlier = log.part(first, start)
        so_far, post = so_far or _evidence(earlier, signs), _evidence(log.part(start, end), signs)
        if _is_another_machine(so_far, post, said_so=start in others):
            reports.append(_runs(earlier, signs, so_far))
            first, so_far = start, post
        else:
            so_far = None
    return (*reports, _runs(log.part(first, None), signs, so_far))


def _is_another_machine(earlier: Evidence, later: Evidence, *, said_so: bool) -> bool:
    if _tells_of_a_run(earlier) and (said_so or _tells_of_a_run(later)):
        return True
    drivers = {each.machine.nvml.driver for each in (earlier, later)}
    chips = [{gpu.value.arch for gpu in each.gpus if gpu.value.arch} for each in (earlier, later)]
    differ = (len(drivers) == 2 and None not in drivers) or (all(chips) and not chips[0] & chips[1])
    return differ and _tells_of_a_run(earlier)


def _tells_of_a_run(evidence: Evidence) -> bool:
    """More than a vague error, of which a later post may give the cause."""
    clear = any(each.sign.depth not in ("failure", "noise") and each.voice == "printed" for each in evidence.signs)
    return clear or bool(evidence.run.layers or evidence.run.cpu_share)
