"""What took the memory that ran out: another program, the context's cache, or the rest of a machine that shares it."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import fallback, placement
from doctor.diagnosis.rules.leads import Lead, Weigher, cite
from doctor.diagnosis.rules.printed.circumstances import seen
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Depth, Sighting, Sign

_SAVED_SIZE = re.compile(r"total state size = +(\d{1,9})")
_LARGE_PROMPT = 50  # MiB


def on_the_cpu(sign: Sign, lead: Lead, evidence: Evidence) -> Lead:
    """A guess that memory ran out means RAM where no layer is on a GPU. A back end still keeps buffers there."""
    if not sign.vague or (lead.id, lead.confidence, lead.advice) != ("memory.vram", "possible", None):
        return lead
    run, placed = evidence.run, fallback.on_cpu(evidence) or fallback.cpu_asked_for(evidence)
    unasked = None if run.layers_asked or placement.cpu_share(run) is not None else seen(evidence, "default-layers")
    if not (shown := placed or unasked):
        return lead
    rivals = tuple(id for id in lead.rivals if id != "memory.host")
    lead = replace(lead, id="memory.host", rivals=(lead.id, *rivals) if run.has_backend else rivals)
    summary = f"{lead.summary} No layer is on a GPU, so that is RAM."
    return replace(lead, summary=summary, sources=(*lead.sources, *shown.sources[:1]), advice="memory.context-in-ram")


def filled_by_prompts(lead: Lead, evidence: Evidence) -> Lead:
    """llama-server keeps earlier prompts' caches in RAM, so it grows long after its model has loaded."""
    if lead.id != "memory.host" or lead.advice not in (None, "memory.limit"):
        return lead
    if not (saved := _seen(evidence, "bug.prompt-cache")):
        return lead
    sizes = [int(found[1]) for line in saved.sources if (found := _SAVED_SIZE.search(line.text))]
    if sizes and max(sizes) < _LARGE_PROMPT:
        return lead
    summary = f"{lead.summary} The server keeps earlier prompts in RAM, which most often is what filled it."
    advice = lead.advice or "memory.saved-prompts"
    return replace(lead, summary=summary, sources=(*lead.sources, saved.sources[0]), advice=advice)


def _vram(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    refused, whole = evidence.run.refused, evidence.run.vram
    if refused and whole and refused.value > whole.value:
        summary = f"{lead.summary} One tensor is larger than the whole GPU, as with a very long input or a large image."
        return replace(lead, summary=summary, advice="memory.one-tensor")
    if placement.held(evidence.run):
        summary = f"{lead.summary} {placement.held_words(evidence.run)}"
        sources = (*lead.sources, *cite(evidence.run.vram_free))
        return replace(lead, summary=summary, sources=sources, advice="memory.shared")
    if lead.advice:
        return lead
    if shared := _seen(evidence, "memory.tegra") or _only_an_apu(lead, evidence):
        return _because(lead, shared)
    return _of_the_context(lead, evidence, "memory.context")


def _only_an_apu(lead: Lead, evidence: Evidence) -> Sighting | None:
    """Many logs name a Ryzen's graphics beside the card that does the work."""
    several = max(len(evidence.gpus), evidence.gpu_count or 0) > 1
    nvidia = evidence.vendor == "nvidia" or any(re.search(r"\bCUDA\d", source.text) for source in lead.sources)
    return None if several or nvidia else _seen(evidence, "memory.apu")


def _ram(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    return lead if lead.advice else _of_the_context(lead, evidence, "memory.context-in-ram")


def _of_the_context(lead: Lead, evidence: Evidence, advice: str) -> Lead:
    if not (context := _seen(evidence, "memory.context")):
        return lead
    length = f" It is {evidence.run.context.value} tokens long." if evidence.run.context else ""
    found = _because(lead, context)
    return replace(found, summary=found.summary + length, advice=advice)


def _shared_memory(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A Mac reports many a bad address as a bus error."""
    return None if evidence.system == "macos" else lead


def _seen(evidence: Evidence, advice: str) -> Sighting | None:
    return next((each for each in evidence.signs if each.sign.advice == advice and each.voice != "guessed"), None)


def _because(lead: Lead, reason: Sighting) -> Lead:
    summary = f"{lead.summary} {reason.sign.summary}"
    return replace(lead, summary=summary, sources=(*lead.sources, reason.sources[0]), advice=reason.sign.advice)


def _unless_memory_follows(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """For a library that complains as it is imported. A program that lived to run out of memory did without it."""
    short = (each for each in evidence.signs if each.sign.id.startswith("memory.") and each.voice == "printed")
    if sighting.raised or not any(each.sources[-1].line > sighting.sources[-1].line for each in short):
        return lead
    return replace(lead, depth=Depth.FAILURE)


TOPICS: dict[str, Weigher] = {
    "unless-memory-follows": _unless_memory_follows,
    "vram": _vram,
    "ram": _ram,
    "shared-memory": _shared_memory,
    "circumstance": lambda *_: None,
}
