"""Which of a server's runs to answer for, and whether a later one shows its fault to be cured."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.diagnosis.diagnoser import Explanation
from doctor.diagnosis.rules.placement import OF_THE_GPU, cpu_share
from doctor.evidence.known import Evidence
from feed.base.findings import errors

Answer = tuple[tuple[Explanation, ...], Evidence]


def gravity(answer: Answer) -> tuple[bool, bool]:
    return bool(errors(answer[0])), bool(answer[0])


def latest_fault(runs: Sequence[Answer]) -> Answer:
    """The last run of one machine that shows an error, or else any finding."""
    findings, evidence = max(reversed(runs), key=gravity)
    later = [(found, run) for found, run in runs if run.first_line > evidence.first_line]
    if not (findings and later):
        return findings, evidence
    first = findings[0]
    summary = f"{first.summary} That was before the server was started again, at line {later[0][1].first_line}."
    if cure := _sign_of_a_cure(first, evidence, [run for _, run in later]):
        summary += f" Since then it has {cure}."
        first = replace(first, severity="warning" if first.severity == "error" else first.severity)
    told = {finding.id for finding in findings}
    newer = [found[0] for found, _ in later if found and found[0].id not in told]
    also = [replace(each, summary=f"In a later run: {each.summary}") for each in newer[-1:]]
    return (replace(first, summary=summary), *findings[1:], *also), evidence


def _sign_of_a_cure(fault: Explanation, failed: Evidence, later: Sequence[Evidence]) -> str | None:
    """An answer alone is none: it may come from the CPU or from another model, and may be garbage."""
    if fault.id == "engine.cpu-fallback" or fault.id.startswith((*OF_THE_GPU, "arch.", "jit.")):
        return "used the GPU" if any(cpu_share(each.run) not in (None, 1) for each in later) else None
    # A llama-server that could not open its model is cured by the right path.
    mistyped = fault.id == "model.access" and failed.run.app == "llama.cpp"
    alike = [each for each in later if mistyped or failed.models <= each.models]
    if fault.id == "engine.partial-offload":
        return "put the whole model on the GPU" if any(cpu_share(each.run) == 0 for each in alike) else None
    # A fault that came between answers may come again.
    if failed.answered or fault.id.endswith(".wrong-result"):
        return None
    return "answered" if any(each.answered and cpu_share(each.run) != 1 for each in alike) else None
