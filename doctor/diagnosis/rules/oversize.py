"""A model that the card cannot hold, so that asking for all of its layers would fail."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.placement import LONG_CONTEXT
from doctor.evidence.known import Evidence, Fact, Run
from doctor.evidence.source import Source
from feed.base.text import size

BYTES_AT_4_BITS = 0.6  # for each parameter, as in Q4_K_M
_BYTES_AT = {4: BYTES_AT_4_BITS, 8: 1.06, 16: 2.0}
_WIDE = re.compile(r"\db\b[\w.-]*?[-_.](?:q(8)_[0k]|b?fp?(16))(?![a-z\d])", re.I)
_NARROW = re.compile(r"[-_.]i?q[1-6]_", re.I)
_MOST_OF_A_CARD, _LITTLE_OF_A_CARD = 0.5, 0.2
_FITTING_PACE = 30  # tokens a second
_SMALL_CARD = 9_000_000_000  # bytes
_ASKS_FOR_ALL = {
    "cpu.not-asked": "cpu.too-large",
    "cpu.not-asked-or-unable": "cpu.too-large-or-unable",
    "cpu.on-purpose": "cpu.on-purpose-too-large",
}


def heeded(lead: Lead, evidence: Evidence) -> Lead:
    """`lead`, with other advice if it would ask for all the layers of such a model."""
    if evidence.probed or lead.advice not in _ASKS_FOR_ALL:
        return lead
    found = too_large(lead, evidence)
    return replace(found, advice=_ASKS_FOR_ALL[lead.advice]) if found else lead


def too_large(lead: Lead, evidence: Evidence) -> Lead | None:
    """`lead` with both sizes, if the weights alone take more than the card has."""
    run = evidence.run
    measured = run.model_bytes or run.cpu_bytes
    weights, room = measured or _weights_by_name(run), _room(evidence)
    if not (weights and room) or weights.value <= room.value or run.option("several-gpus"):
        return None
    model = "The model" if measured else f"At {_bits(run)} bits the model"
    why = f"{model} takes about {size(weights.value)}, more than the GPU has (at most {size(room.value)})."
    return replace(lead, summary=f"{lead.summary} {why}", sources=(*lead.sources, *cite(weights, room)))


def nearly_fills(lead: Lead, evidence: Evidence) -> Lead | None:
    """`lead` with both sizes, if by its name the model leaves the card little room for a context."""
    weights, room = _weights_by_name(evidence.run), _room(evidence)
    if not (weights and room) or weights.value < _MOST_OF_A_CARD * room.value or evidence.run.option("several-gpus"):
        return None
    if evidence.run.speed and evidence.run.speed.value >= _FITTING_PACE:
        return None
    takes = f"At {_bits(evidence.run)} bits the model takes about {size(weights.value)}"
    why = f"{takes}: as a rule it does not fit together with its context."
    return replace(lead, summary=f"{lead.summary} {why}", sources=(*lead.sources, *cite(weights, room)))


def leaves_room(run: Run) -> tuple[Source, ...]:
    """The lines by which the weights take a small part of what is free, where no long context is shown."""
    weights = run.model_bytes or (None if run.gpu_bytes and run.gpu_bytes.value else run.cpu_bytes)
    weights, free = weights or _weights_by_name(run), run.vram_free
    if not (weights and free) or (run.context and run.context.value > LONG_CONTEXT):
        return ()
    return cite(weights, free) if weights.value < _LITTLE_OF_A_CARD * free.value else ()


def with_projector(lead: Lead, evidence: Evidence) -> Lead:
    """`lead` with its reason, if it gives none and ollama has set memory aside for images."""
    projector = evidence.shown("projector")
    if not projector or lead.advice != "engine.partial-offload":
        return lead
    summary = f"{lead.summary} This is a vision model, and ollama sets a gigabyte or more aside for its projector."
    return replace(lead.citing(*projector), summary=summary, advice="placed.projector")


def vision_on_a_small_card(evidence: Evidence) -> tuple[Source, ...]:
    """The lines that show both. ollama puts no layer on a GPU that cannot hold the projector as well."""
    model, room = evidence.shown("vision-model"), _room(evidence)
    return (*model, room.source) if model and room and room.value < _SMALL_CARD else ()


def _bits(run: Run) -> int:
    """By the model's name. Most are run at 4, and a wider type beside that is a projector's or a folder's."""
    line = run.parameters.source.text if run.parameters else ""
    wide = None if _NARROW.search(line) else _WIDE.search(line)
    return int(wide[1] or wide[2]) if wide else 4


def _weights_by_name(run: Run) -> Fact[int] | None:
    return Fact(int(run.parameters.value * _BYTES_AT[_bits(run)]), run.parameters.source) if run.parameters else None


def _room(evidence: Evidence) -> Fact[int] | None:
    """What a card's name says of its size counts only where there is no other card."""
    run = evidence.run
    if shown := run.vram or run.vram_free:
        return shown
    if len(evidence.gpus) != 1 or (evidence.gpu_count or 1) > 1:
        return None
    return run.vram_named or evidence.vram_at_most
