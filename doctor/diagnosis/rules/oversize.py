"""A model that the card cannot hold, so that asking for all of its layers would fail."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Fact, Run
from feed.base.text import size

_BYTES_AT_4_BITS = 0.55  # for each parameter
_ASKS_FOR_ALL = {
    "cpu.not-asked": "cpu.too-large",
    "cpu.not-asked-or-unable": "cpu.too-large-or-unable",
    "cpu.on-purpose": "cpu.on-purpose-too-large",
}
_GEFORCE = re.compile(r"\b[RG]TX ?[1-5]0([5-9])0")
_MOST_OF_A_90, _MOST_OF_THE_OTHERS = 32 << 30, 16 << 30


def heeded(lead: Lead, evidence: Evidence) -> Lead:
    """`lead`, with other advice if it would ask for all the layers of such a model."""
    if evidence.probed or lead.advice not in _ASKS_FOR_ALL or evidence.run.option("several-gpus"):
        return lead
    run = evidence.run
    weights, room = run.model_bytes or run.cpu_bytes or weights_by_name(run), _room(evidence)
    if not (weights and room) or weights.value <= room.value:
        return lead
    why = f"The model takes about {size(weights.value)}, and the GPU has at most {size(room.value)}."
    sources = (*lead.sources, *cite(weights, room))
    return replace(lead, summary=f"{lead.summary} {why}", sources=sources, advice=_ASKS_FOR_ALL[lead.advice])


def weights_by_name(run: Run) -> Fact[int] | None:
    return Fact(int(run.parameters.value * _BYTES_AT_4_BITS), run.parameters.source) if run.parameters else None


def _room(evidence: Evidence) -> Fact[int] | None:
    """Where the log gives no size, the most that a GeForce of that class is sold with."""
    run = evidence.run
    if shown := run.vram or run.vram_free:
        return shown
    if len(evidence.gpus) != 1 or (evidence.gpu_count or 1) > 1:
        return None
    source = evidence.gpus[0].source
    if run.vram_named or not (card := _GEFORCE.search(source.text)):
        return run.vram_named
    return Fact(_MOST_OF_A_90 if card[1] == "9" else _MOST_OF_THE_OTHERS, source)
