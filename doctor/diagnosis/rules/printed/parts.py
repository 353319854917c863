"""Which part of an engine failed, where a line says only that a check failed or that the program died."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.diagnosis.rules import placement
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.printed.circumstances import seen, split_layers
from doctor.evidence.known import Evidence
from doctor.evidence.log.patterns import compiled, says
from doctor.evidence.log.tables import any_of, tables
from doctor.evidence.signs import Sighting, Sign
from doctor.evidence.source import Source
from feed.base.findings import FindingId

_BARE = ("bug.check", "bug.crash", "engine.died", "engine.died-answering")
"""The advice of the leads that name no part."""
_ON_A_GPU = ("bug.in-backend", "bug.backend", "bug.flash", "bug.kernel")
_TOP_FRAMES = 12
_NEAR = 6  # lines
_IN_A_LOAD = r"process (?:has terminated|no longer running)|do load request"
_BACK_ENDS = {"cuda": "CUDA", "hip": "ROCm", "vk": "Vulkan", "sycl": "SYCL", "opencl": "OpenCL", "cann": "CANN"}


def named(sign: Sign, lead: Lead, evidence: Evidence) -> Lead:
    """By the names in its lines and frames, or else by what the program was doing."""
    if lead.id != "engine.bug":
        return lead
    found = _part_of(sign, lead, evidence) if lead.advice in _BARE else lead
    if found.advice in (*_BARE, *_ON_A_GPU) and (split := split_layers(evidence)):
        summary = f"{found.summary} Each layer was split over several GPUs, a mode that often has bugs."
        return _narrowed(found, found.id, summary, "bug.split-first", split)
    if found.advice in (*_BARE, *_ON_A_GPU) and (drafting := _drafting(lead, evidence)):
        summary = f"{found.summary} {drafting.sign.summary}"
        return _narrowed(found, found.id, summary, "bug.drafting", drafting.sources[0])
    return found


def _drafting(lead: Lead, evidence: Evidence) -> Sighting | None:
    """Unless the program was started again without it, and failed all the same."""
    if not (drafting := seen(evidence, "drafting")):
        return None
    last, failed = drafting.sources[0].line, max((line.line for line in lead.sources), default=0)
    return None if any(last < command.source.line < failed for command in evidence.run.commands) else drafting


def _part_of(sign: Sign, lead: Lead, evidence: Evidence) -> Lead:
    if evidence.run.app in ("pytorch", "vllm"):
        return _by_step(lead, evidence) or lead
    if found := in_lines(lead, (*lead.sources, *_frames(evidence)), evidence):
        return found
    narrowed = _by_step(lead, evidence) or _foreign_model(lead, evidence)
    return narrowed or (_on_a_gpu(lead, evidence) if sign.vague and not evidence.crash else lead)


def in_lines(lead: Lead, lines: Sequence[Source], evidence: Evidence) -> Lead | None:
    """The first part of the table that any of the lines names."""
    for part in tables().part:
        pattern = any_of(part.messages)
        if line := next((line for line in lines if says(pattern, line.text)), None):
            name = next(filter(None, compiled(pattern).search(line.text.encode(errors="replace")).groups()), b"")
            summary = part.summary.replace("{}", _back_end(name.decode(), evidence))
            return _narrowed(lead, part.id, summary, part.advice, line)
    return None


def _frames(evidence: Evidence) -> tuple[Source, ...]:
    native = evidence.crash.stack[:_TOP_FRAMES] if evidence.crash else ()
    of_go = seen(evidence, "go-frame")
    return (*native, *(of_go.sources if of_go else ()))


def _by_step(lead: Lead, evidence: Evidence) -> Lead | None:
    for step in (each for each in evidence.signs if each.sign.topic == "step" and each.voice != "guessed"):
        near = (line for line in step.sources if any(abs(line.line - end.line) <= _NEAR for end in lead.sources))
        if line := next(near, None):
            return _narrowed(lead, step.sign.id, step.sign.summary, step.sign.advice, line)
    return None


def _narrowed(lead: Lead, id: FindingId, summary: str, advice: str | None, line: Source) -> Lead:
    rivals = lead.rivals if id == lead.id else (lead.id,)
    return replace(lead, id=id, summary=summary, sources=(*lead.sources, line), rivals=rivals, advice=advice)


def _foreign_model(lead: Lead, evidence: Evidence) -> Lead | None:
    model = seen(evidence, "foreign-model")
    if not model or not any(says(_IN_A_LOAD, source.text) for source in lead.sources):
        return None
    summary = "ollama's runner died as it loaded a GGUF from another hub, most often one that this version cannot read."
    return _narrowed(lead, "model.unsupported", summary, "model.foreign", model.sources[0])


def _on_a_gpu(lead: Lead, evidence: Evidence) -> Lead:
    shown = evidence.run.backends_loaded or evidence.run.backends_named
    if not shown or len(shown.value) != 1 or placement.cpu_share(evidence.run) == 1:
        return lead
    name = _back_end(min(shown.value), evidence)
    summary = (
        f"The engine died with its {name} back end in use, most often because that fails "
        "on this model, GPU or driver in this version."
    )
    return replace(lead, summary=summary, sources=(*lead.sources, *cite(shown)))


def _back_end(name: str, evidence: Evidence) -> str:
    if name.lower() == "cuda" and evidence.vendor == "amd":
        # ROCm's is built from the same files.
        return "ROCm"
    return _BACK_ENDS.get(name.lower(), name.capitalize())
