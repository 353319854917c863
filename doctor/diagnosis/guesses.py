"""The likeliest cause of an error that no sign knows.

Its wording, the stage that failed, the usual cause of such a failure and the known messages that it reads like each
vote. The weights are those that named most causes in the kept logs, with each log's own signs left out.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.diagnosis.advice.table import table
from doctor.diagnosis.diagnoser import root_first
from doctor.diagnosis.rules.leads import Lead
from doctor.diagnosis.rules.printed.weighing import Weighed
from doctor.evidence.known import Evidence
from doctor.evidence.log.unknown import likenesses
from doctor.evidence.signs import Depth, Likeness, Sign
from feed.base.findings import FindingId

_HINTS = {"wording": 0.75, "stage": 2.0}
_USUAL, _USUAL_OF_A_CRASH = 0.5, 1.5
_SHARPNESS = 1.5
"""A likeness votes with its score to this power, so that one close message counts for more than several far ones."""
_ONLY_WARNED = 0.6
_LEAST_VOTES = 0.15
_CLOSE = 0.25
"""From this score on, the known message lends its meaning and its advice, and not only its cause."""
_OVERRULES = 0.45
"""The score that it needs to put a cause before those that have a hint."""
_ALONE, _ALONE_IF_WARNED, _ALONE_AT_END = 0.4, 0.5, 0.2
"""The score that a line needs where none reports a failure."""
_ONLY_AT_A_START = ("loader", "package", "cpu")
_NOT_ON_A_MAC = ("driver", "device", "container", "jit", "gpu", "rocm")


def refined(weighed: Sequence[Weighed], evidence: Evidence) -> list[Weighed]:
    """The winner takes the place of the leads that say only that something failed."""
    known = [(sign, lead) for sign, lead in weighed if sign.topic not in _HINTS]
    # A backtrace or another fact may have made more of a vague sign.
    vague = [
        (sign, lead)
        for sign, lead in known
        if sign.vague and (lead.id, lead.confidence, lead.severity) == (sign.id, "possible", "error")
    ]
    own = [(sign, lead) for sign, lead in weighed if not _of_another_app(sign, evidence)]
    winner = _elect(list(_hints(own, vague)), _fitting(evidence)) if vague else None
    if winner is None:
        return known
    sign, guess = winner
    guess = replace(guess, depth=min(lead.depth for _, lead in vague))
    return [*(each for each in known if each not in vague), (sign, guess)]


def suspicion(evidence: Evidence) -> list[Lead]:
    """For a log that gives no finding: a line which reports no failure, but reads much like a known one."""
    alike = _fitting(evidence)
    close = {each.suspect for each in alike if each.score >= _needed_alone(each)}
    winner = _elect([], [each for each in alike if each.suspect in close])
    return [replace(winner[1], severity="warning")] if winner else []


def _needed_alone(like: Likeness) -> float:
    if like.suspect.only_warned:
        return _ALONE_IF_WARNED
    return _ALONE_AT_END if like.suspect.at_end else _ALONE


def _hints(weighed: Sequence[Weighed], vague: Sequence[Weighed]) -> Iterator[tuple[Weighed, float]]:
    """Each with its votes. The first for a cause speaks for it."""
    # The stage counts only where the error's own words say nothing.
    yield from [(each, votes) for topic, votes in _HINTS.items() for each in weighed if each[0].topic == topic][:1]
    if usual := [(sign, lead) for sign, lead in vague if lead.id != "engine.failed" or lead.rivals]:
        sign, lead = min(usual, key=lambda each: root_first(each[1]))
        yield (sign, lead), _USUAL_OF_A_CRASH if lead.depth <= Depth.CRASH else _USUAL


def _elect(hints: Sequence[tuple[Weighed, float]], alike: Sequence[Likeness]) -> Weighed | None:
    votes = _votes(alike)
    for (_, lead), more in hints:
        votes[lead.id] += more
    ranked = sorted((id for id in votes if votes[id] >= _LEAST_VOTES), key=votes.__getitem__, reverse=True)
    if not ranked:
        return None
    hinted = {lead.id for (_, lead), _ in hints}
    close = {each.sign.id for each in alike if each.score >= _OVERRULES}
    first = next(id for id in ranked if id in hinted or id in close or not hinted)
    others = [id for id in ranked if id != first]
    hint = next(((sign, lead) for (sign, lead), _ in hints if lead.id == first), None)
    sign, lead = hint or _borrowed(max((each for each in alike if each.sign.id == first), key=lambda each: each.score))
    rivals = dict.fromkeys((*others[:1], *lead.rivals, *others[1:]))
    return sign, replace(lead, rivals=tuple(rivals)[:2])


def _votes(alike: Sequence[Likeness]) -> dict[FindingId, float]:
    """Each cause has those of its best line: a log repeats itself."""
    by_line: dict[tuple[FindingId, int], float] = defaultdict(float)
    for each in alike:
        weight = _ONLY_WARNED if each.suspect.only_warned else 1
        by_line[each.sign.id, each.suspect.source.line] += weight * each.score**_SHARPNESS
    votes: dict[FindingId, float] = defaultdict(float)
    for (id, _), count in by_line.items():
        votes[id] = max(votes[id], count)
    return votes


def _borrowed(like: Likeness) -> Weighed:
    sign = like.sign
    lead = Lead(sign.id, Depth.NOISE, "possible", f"Perhaps {table().causes[sign.id].words}.", (like.suspect.source,))
    if like.score < _CLOSE:
        return sign, replace(lead, summary=f"{lead.summary} I do not know this message, and go by its words.")
    meaning = lead.summary if "{}" in sign.summary else sign.summary
    example = textwrap.shorten(like.example, 120, placeholder=" ...")
    summary = f'{meaning} That is a guess: I do not know this message, but it reads like "{example}".'
    return sign, replace(lead, summary=summary, advice=sign.advice, blame=sign.blame)


def _fitting(evidence: Evidence) -> list[Likeness]:
    """The known messages that the suspect lines read like, and whose cause this machine can have."""
    absent = set(_NOT_ON_A_MAC if evidence.system == "macos" else ())
    if not evidence.machine.host.wsl:
        absent.add("wsl")
    if evidence.answered:
        absent.update(_ONLY_AT_A_START)
    if evidence.vendor not in (None, "amd"):
        absent.add("rocm")
    alike = (each for suspect in evidence.suspects for each in likenesses(suspect))
    possible = (each for each in alike if each.sign.id.partition(".")[0] not in absent)
    return [each for each in possible if not _of_another_app(each.sign, evidence)]


def _of_another_app(sign: Sign, evidence: Evidence) -> bool:
    shown = evidence.run.app_names
    return bool(sign.app and shown) and sign.app not in shown
