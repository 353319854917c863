"""Explains a log: reads it into evidence, and diagnoses each machine that it tells of."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from doctor.diagnosis import guesses, restarts
from doctor.diagnosis.diagnoser import Explanation, conclude
from doctor.diagnosis.known_bugs.command import known_advisories
from doctor.diagnosis.known_bugs.evidence import known_bugs, symptom_sign
from doctor.diagnosis.rules import fallback, offload, oversize, slowness, stale
from doctor.diagnosis.rules.leads import Rule
from doctor.diagnosis.rules.printed import undecided, weighing
from doctor.evidence.known import Evidence
from doctor.evidence.log.harmless import Harmless
from doctor.evidence.log.patterns import says
from doctor.evidence.log.read import read_log
from doctor.evidence.log.reader import PIECE
from doctor.evidence.log.tables import any_of, tables
from doctor.evidence.signs import Sighting, Sign
from feed.catalog.advisories import Advisory

# Signals as Python and as a shell report them, and Windows' statuses, each with the words that a log has for it.
_ENDINGS = {
    "Illegal instruction": (-4, 132, 0xC000001D),
    "0xC0000135": (0xC0000135,),
    "0xC0000139": (0xC0000139,),
    "Killed": (-9, 137),
    "SIGSEGV": (-7, -8, -11, 135, 136, 139, 0xC0000005),
}

RUN_RULES: tuple[Rule, ...] = (
    fallback.on_cpu,
    fallback.cpu_asked_for,
    offload.partial_offload,
    slowness.slower_version,
    slowness.wrong_gpu,
    slowness.slow_build,
    slowness.too_many_threads,
    stale.stale_server,
)


class Explained(Struct, frozen=True):
    findings: tuple[Explanation, ...]
    evidence: Evidence
    """Of the machine that the first finding is about."""
    harmless: tuple[Harmless, ...]


def explain_text(text: str, *, returncode: int | None = None, hidden_by_us: bool = False) -> tuple[Explanation, ...]:
    """For a program's output, with its exit status where that is known.

    `hidden_by_us` says that we started it without any GPU, so that its lack of one is no cause.
    """
    pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    return explain(pieces, known_advisories(), returncode=returncode, hidden_by_us=hidden_by_us).findings


def explain(
    pieces: Iterable[str], advisories: Sequence[Advisory], *, returncode: int | None = None, hidden_by_us: bool = False
) -> Explained:
    reading = read_log(pieces, [sign for sign in map(symptom_sign, advisories) if sign.messages])
    reports = [list(runs) for runs in reading.reports]
    if returncode:
        ending = Sighting(_sign_of(returncode), reading.ending)
        last = reports[-1][-1]
        reports[-1][-1] = replace(last, signs=(*last.signs, ending))
    diagnosed = ([(_diagnose(run, advisories, hidden_by_us), run) for run in runs] for runs in reports)
    answers = [restarts.latest_fault(runs) for runs in diagnosed]
    # The first report that shows a fault is the one to answer.
    findings, evidence = max(answers, key=restarts.gravity)
    if not findings and (guess := undecided.usual_cause(evidence)):
        findings = conclude(evidence, [guess])
    others = [found[0] for found, other in answers if found and other is not evidence]
    return Explained(_with_others(findings, others), evidence, reading.harmless)


def _diagnose(evidence: Evidence, advisories: Sequence[Advisory], hidden_by_us: bool) -> tuple[Explanation, ...]:
    leads = list(weighing.together(guesses.refined(weighing.each_sign(evidence), evidence), evidence))
    placed = filter(None, (rule(evidence) for rule in RUN_RULES))
    leads += [*known_bugs(evidence, advisories, leads), *placed]
    meant = ("device.hidden", "engine.cpu-fallback") if hidden_by_us else ()
    kept = (lead for lead in leads or guesses.suspicion(evidence) if lead.id not in meant)
    return conclude(evidence, (oversize.heeded(lead, evidence) for lead in kept))


def _with_others(findings: tuple[Explanation, ...], others: Sequence[Explanation]) -> tuple[Explanation, ...]:
    """Add the root cause of each other report, where it is not the same."""
    different = {other.id: other for other in reversed(others) if other.id != findings[0].id}
    apart = [
        replace(other, severity="warning", summary=f"Another report in this thread: {other.summary}")
        for other in reversed(different.values())
    ]
    if apart and findings[0].confidence == "certain":
        # Nothing says which of the reports is the user's.
        return (replace(findings[0], confidence="likely", decide="doctor check"), *findings[1:], *apart)
    return (*findings, *apart)


def _sign_of(returncode: int) -> Sign:
    for words, codes in _ENDINGS.items():
        if returncode in codes or returncode & 0xFFFFFFFF in codes:
            return next(sign for sign in tables().sign if says(any_of(sign.messages), words))
    summary = f"The program ended with status {returncode}, and I cannot tell why from its output."
    return Sign(id="engine.failed", depth="failure", confidence="possible", summary=summary)
