"""A model of which the GPU holds only part, and why. The facts may be a process's or a log's."""

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.oversize import leaves_room, too_large, with_projector
from doctor.diagnosis.rules.placement import (
    HUGE_CONTEXT,
    LEAST_EXPERTS,
    cite_placement,
    cpu_share,
    fits_now,
    held,
    held_words,
    overfills,
    why_it_does_not_fit,
)
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth
from feed.base.text import size

_SLOW = 10  # tokens a second
_SLIGHT = 0.05  # of the model; so little on the CPU is worth only a warning


def partial_offload(evidence: Evidence) -> Lead | None:
    """The GPU holds only part of the model."""
    run, share = evidence.run, cpu_share(evidence.run)
    if share == 0:
        return experts_on_cpu(run) or _spilled(evidence) or _forced(run)
    if share is None:
        return _forced(run) or _card_held(run) or _many_slots(evidence)
    if share == 1:
        return None
    if spilled := _spilled(evidence):
        return spilled
    if run.layers:
        on_gpu, total = run.layers.value.on_gpu, run.layers.value.total
        summary = f"Only {on_gpu} of {total} layers are on the GPU"
    else:
        on_gpu, summary = 0, f"Only {1 - share:.0%} of the model is on the GPU"
    # A paste that ends before the GPU's buffers may lack some of the CPU's too.
    amount = f" ({size(run.cpu_bytes.value)})" if run.cpu_bytes and run.gpu_bytes else ""
    summary += f": {share:.0%} of it{amount} runs on the CPU, which sets the pace."
    if run.estimated:
        summary = f"Part of the model, up to about {share:.0%} of it{amount}, runs on the CPU, which sets the pace."
    lead = Lead("engine.partial-offload", Depth.SLOW, "certain", summary, cite_placement(run))
    if share < _SLIGHT:
        lead = replace(lead, severity="warning")
    asked = run.layers_asked.value if run.layers_asked else 0
    if run.app == "ollama" and run.layers and asked > on_gpu and not run.gpu_bytes:
        # This is its planner's count, which `num_gpu` overrules.
        summary = f"`num_gpu` forces more layers onto the GPU than the {on_gpu} that fit, so it may overflow into RAM."
        sources = (*lead.sources, *cite(run.layers_asked))
        return replace(lead, confidence="likely", summary=summary, sources=sources, advice="partial.forced")
    if 0 < asked <= on_gpu:
        summary = f"{summary} Its settings ask for {asked}."
        lead = replace(lead, summary=summary, sources=(*lead.sources, *cite(run.layers_asked)))
        if fits_now(run) or (run.context_that_fits is None and not overfills(run)):
            return replace(lead, advice="partial.asked")
    lead = why_it_does_not_fit(run, lead)
    return lead if evidence.probed else _with_the_usual_reason(lead, evidence)


def _with_the_usual_reason(lead: Lead, evidence: Evidence) -> Lead:
    run, chosen = evidence.run, evidence.shown("context-by-vram")
    if chosen and run.context and chosen[0].text.rstrip().endswith(f"={run.context.value}"):
        summary = f"{lead.summary} Unless told otherwise, ollama picks that context by the size of the GPU's memory."
        return replace(lead.citing(*chosen), summary=summary) if "context of" in lead.summary else lead
    if lead.advice != "engine.partial-offload":
        return lead
    if oversized := too_large(lead, evidence):
        return replace(oversized, advice="partial.weights")
    if evidence.shown("projector"):
        return with_projector(lead, evidence)
    if run.app == "ollama" and (room := leaves_room(run)):
        why = "The GPU had ample room for the weights: as a rule `num_gpu` asks for no more, or the context is long."
        return replace(lead.citing(*room), summary=f"{lead.summary} {why}", advice="placed.ample-room")
    if run.app in ("llama.cpp", "llama-cpp-python") and run.layers and run.layers.value.on_gpu == 1:
        why = "As a rule just one was asked for, as in examples that were written for a Mac."
        return replace(lead, summary=f"{lead.summary} {why}", advice="partial.asked", blame="settings")
    why = "the model and its context need more than the GPU has free"
    if run.app != "ollama":
        why += ", or no more layers were asked for"
    return replace(lead, summary=f"{lead.summary} As a rule {why}.")


def _forced(run: Run) -> Lead | None:
    """Many runs fit within the engine's margin, so it takes a low speed too."""
    if not (run.tight and run.speed) or not 0 < run.speed.value < _SLOW or run.experts_on_cpu:
        return None
    summary = "All layers are forced onto a GPU in which the engine found too little room for model and context"
    summary += f", so they appear to overflow into RAM: it runs at {run.speed.value:g} tokens a second."
    lead = Lead("engine.partial-offload", Depth.SLOW, "likely", summary, cite(run.tight, run.speed))
    advice = "partial.unfitted" if run.app == "llama.cpp" else "partial.forced"
    return replace(lead, advice=advice, severity="warning")


def _card_held(run: Run) -> Lead | None:
    """Before any model is placed."""
    if not held(run):
        return None
    if run.vram_free and "type=iGPU" in run.vram_free.source.text:
        summary = (
            f"ollama counts only {size(run.vram_free.value)} as free on this integrated GPU, so a larger model runs on "
            "the CPU. Most often it misreads the memory that the GPU shares with the system."
        )
        lead = Lead("engine.partial-offload", Depth.NOISE, "possible", summary, cite(run.vram_free))
        return replace(lead, advice="placed.misread", severity="warning")
    summary = f"{held_words(run)} A model that needs more than the rest will run partly on the CPU."
    lead = Lead("engine.partial-offload", Depth.NOISE, "possible", summary, cite(run.vram_free, *run.holders))
    return replace(lead, advice="partial.held", severity="warning")


def _many_slots(evidence: Evidence) -> Lead | None:
    """ollama starts its runner with one context for each parallel request."""
    context, slots = evidence.run.context, evidence.run.slots
    if evidence.probed or evidence.run.app != "ollama" or not (context and slots):
        return None
    if slots.value < 2 or context.value <= HUGE_CONTEXT:
        return None
    summary = f"{slots.value} parallel requests share a context of {context.value}, which may push layers to the CPU."
    lead = Lead("engine.partial-offload", Depth.NOISE, "possible", summary, cite(context, slots))
    return replace(lead, advice="partial.context", severity="warning")


def experts_on_cpu(run: Run) -> Lead | None:
    """Every layer counts as offloaded, and yet most weights are in RAM."""
    # A mapped file may count whole as the CPU's, so it takes clearly more than the GPU's share to show this.
    mostly = run.cpu_bytes and run.gpu_bytes and run.cpu_bytes.value > max(1.3 * run.gpu_bytes.value, LEAST_EXPERTS)
    if not mostly and not run.experts_on_cpu:
        return None
    amount = f" ({size(run.cpu_bytes.value)})" if run.cpu_bytes else ""
    summary = f"Every layer is on the GPU, but some of their weights{amount}, such as a model's experts, are on the CPU"
    lead = Lead(
        "engine.partial-offload", Depth.SLOW, "likely", f"{summary}.", cite_placement(run), advice="partial.experts"
    )
    if run.experts_on_cpu:
        sources = (*lead.sources, run.experts_on_cpu.source)
        lead = replace(lead, summary=f"{summary}, as its settings ask.", sources=sources)
        if fits_now(run):
            return replace(lead, summary=f"{lead.summary} The GPU has room for them.", advice="partial.asked")
        return replace(lead, severity="info")
    return lead


def _spilled(evidence: Evidence) -> Lead | None:
    """Windows' drivers lend a full GPU some RAM, where others would fail."""
    run = evidence.run
    parts = [run.vram_taken] if run.vram_taken and (cpu_share(run) or run.vram) else [run.gpu_bytes, run.kv_bytes]
    wanted = sum(fact.value for fact in parts if fact)
    unified = evidence.vendor in ("apple", "intel") or any(gpu.value.unified for gpu in evidence.gpus)
    # What is free changes with each load, and a cache that is logged before the weights may be an earlier load's.
    one_load = not (run.kv_bytes and run.gpu_bytes) or run.kv_bytes.source.line > run.gpu_bytes.source.line
    room = run.vram or (run.vram_free if one_load and not evidence.probed else None)
    if unified or (evidence.probed and cpu_share(run)) or not room or wanted <= room.value:
        return None
    summary = f"Model and context take {size(wanted)}, and the GPU has {size(room.value)}: the rest is in RAM."
    sources = cite(run.gpu_bytes, run.kv_bytes, room)
    return Lead("engine.partial-offload", Depth.SLOW, "likely", summary, sources, advice="partial.spilled")
