"""A model that the card cannot hold, so that asking for all of its layers would fail."""

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Fact, Run
from feed.base.text import size

BYTES_AT_4_BITS = 0.6  # for each parameter, as in Q4_K_M
_MOST_OF_A_CARD = 0.5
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
    model = "The model" if measured else "At 4 bits the model"
    why = f"{model} takes about {size(weights.value)}, more than the GPU has (at most {size(room.value)})."
    return replace(lead, summary=f"{lead.summary} {why}", sources=(*lead.sources, *cite(weights, room)))


def nearly_fills(lead: Lead, evidence: Evidence) -> Lead | None:
    """`lead` with both sizes, if by its name the model leaves the card little room for a context."""
    weights, room = _weights_by_name(evidence.run), _room(evidence)
    if not (weights and room) or weights.value < _MOST_OF_A_CARD * room.value or evidence.run.option("several-gpus"):
        return None
    why = f"At 4 bits the model takes about {size(weights.value)}: as a rule it does not fit together with its context."
    return replace(lead, summary=f"{lead.summary} {why}", sources=(*lead.sources, *cite(weights, room)))


def _weights_by_name(run: Run) -> Fact[int] | None:
    return Fact(int(run.parameters.value * BYTES_AT_4_BITS), run.parameters.source) if run.parameters else None


def _room(evidence: Evidence) -> Fact[int] | None:
    """What a card's name says of its size counts only where there is no other card."""
    run = evidence.run
    if shown := run.vram or run.vram_free:
        return shown
    if len(evidence.gpus) != 1 or (evidence.gpu_count or 1) > 1:
        return None
    return run.vram_named or evidence.vram_at_most
