"""Where an engine put its model, and why not all of it on the GPU. The facts may be a process's or a log's."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import ollama, unseen, visibility
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth
from doctor.evidence.source import Source
from feed.base.text import size

_HELD = 0.25  # of the GPU's memory; a desktop takes less
_LEAST_HELD = 2_000_000_000  # bytes
_LONG_CONTEXT = 8192  # tokens
_HUGE_CONTEXT = 32768  # tokens
_SLIGHT = 0.05  # of the model; so little on the CPU is worth only a warning
MOSTLY = 0.5  # of the model
_LEAST_EXPERTS = 3_000_000_000  # bytes; the embeddings, which always stay on the CPU, weigh less
OF_THE_GPU = ("driver.", "device.", "rocm.", "loader.", "container.", "wsl.")  # how the ids of such faults start
_NO_BACK_END = "Most often the runner has not loaded its back end for the GPU, whose libraries are missing or broken."
_OR_NO_GPU = {None: "cpu.unseen-or-none", "cpu.no-backend": "cpu.no-backend-or-none"}


def cpu_share(run: Run) -> float | None:
    """How much of the model runs on the CPU, from 0 to 1."""
    if run.gpu_bytes and not run.gpu_bytes.value:
        return 1.0
    if run.cpu_share:
        return run.cpu_share.value
    if run.layers:
        return max(1 - run.layers.value.on_gpu / max(run.layers.value.total, 1), 0.0)
    if run.gpu_bytes:
        on_cpu = run.cpu_bytes.value if run.cpu_bytes else 0
        return on_cpu / (on_cpu + run.gpu_bytes.value) if on_cpu > _LEAST_EXPERTS else 0.0
    return 1.0 if run.gpus_seen and not run.gpus_seen.value else None


def on_cpu(evidence: Evidence) -> Lead | None:
    """The engine does not use a GPU at all."""
    run, share = evidence.run, cpu_share(evidence.run)
    if share is not None and share < 1:
        return None
    expected = _gpu_expected(evidence)
    # ollama comes with GPU back ends, where another engine may have been built for the CPU on purpose.
    lacking = run.lacks_backend and (expected or (run.app == "ollama" and not evidence.probed))
    cannot = _built_without_gpu(run) or run.backends_failed or lacking
    if (share is None and not cannot) or (evidence.probed and not evidence.gpus):
        return None
    lead = _on_purpose(evidence) or visibility.hidden(evidence) or _why_on_cpu(evidence)
    lead = replace(lead, sources=(*lead.sources, *_placed(run), *expected))
    if _model_refused(evidence):
        lead = replace(lead, depth=Depth.SLOW)
    if expected or lead.id != "engine.cpu-fallback" or lead.severity == "info":
        return lead
    # On a machine without a GPU this is as it should be.
    summary = f"{lead.summary} That is a fault only if this machine has a GPU."
    advice = _OR_NO_GPU.get(lead.advice, lead.advice)
    return replace(lead, severity="warning", confidence="possible", summary=summary, advice=advice)


def _model_refused(evidence: Evidence) -> bool:
    """That ends the run on any device, so it outranks what only keeps the GPU away."""
    printed = (each.sign for each in evidence.signs if each.voice == "printed" and not each.went_on)
    return any(sign.id.startswith("model.") and sign.depth in ("cause", "error") for sign in printed)


def _gpu_expected(evidence: Evidence) -> tuple[Source, ...]:
    """What shows that there is a GPU, or that the user asked for one."""
    asked = evidence.run.layers_asked
    return cite(*evidence.gpus[:1], asked if asked and asked.value else evidence.run.gpu_wanted)


def _built_without_gpu(run: Run) -> bool:
    return run.backends_built is not None and not run.backends_built.value


def _placed(run: Run) -> tuple[Source, ...]:
    return cite(run.layers, run.cpu_share, run.gpu_bytes, run.cpu_bytes)


def _on_purpose(evidence: Evidence) -> Lead | None:
    asked = evidence.run.layers_asked
    if not asked or asked.value:
        return None
    summary = "The model runs on the CPU, as its settings ask: they put no layer on the GPU."
    lead = Lead("engine.cpu-fallback", Depth.SLOW, "certain", summary, cite(asked), advice="cpu.on-purpose")
    lead = replace(lead, blame="settings", severity="info")
    if evidence.probed or not (unable := _shows_no_gpu(evidence.run)):
        return lead
    summary = "The model runs on the CPU: the engine has no GPU that it can use, and its settings ask for none either."
    advice = (
        "cpu.on-purpose-unseen" if evidence.run.has_backend or evidence.run.app == "ollama" else "cpu.on-purpose-unable"
    )
    return replace(lead, confidence="likely", summary=summary, sources=(*lead.sources, *unable), advice=advice)


def _shows_no_gpu(run: Run) -> tuple[Source, ...]:
    """The other apps load no back end for a GPU once they are told to use none."""
    unloaded = run.backends_loaded if run.lacks_backend and run.app in ("llama.cpp", "llama-cpp-python") else None
    unseen = run.gpus_seen if run.gpus_seen and not run.gpus_seen.value else None
    if unseen and run.app == "ollama" and run.gpus_seen_by == "plan":
        # Its plan says so for `num_gpu` 0 too.
        unseen = None
    return cite(unseen, run.backends_built if _built_without_gpu(run) else None, unloaded)


def cpu_asked_for(evidence: Evidence) -> Lead | None:
    """A command, in a paste that does not show where the model went."""
    if evidence.probed or cpu_share(evidence.run) is not None or on_cpu(evidence):
        return None
    lead = _on_purpose(evidence)
    return replace(lead, confidence="likely") if lead else None


def _why_on_cpu(evidence: Evidence) -> Lead:
    run = evidence.run
    lead = Lead("engine.cpu-fallback", Depth.SLOW, "certain" if evidence.probed else "likely", "")
    if run.backends_failed:
        name = re.split(r"[/\\]", run.backends_failed[0].value)[-1]
        summary = f"The back end {name} is there but does not load, so the engine goes on slowly without it."
        sources = cite(*run.backends_failed[:2])
        return Lead("loader.missing-library", Depth.ERROR, "likely", summary, sources, advice="backend.failed")
    if _built_without_gpu(run):
        what = f"PyTorch {run.torch.value}" if run.torch else "This build of the engine"
        summary = f"{what} has no GPU code, so it runs on the CPU."
        return replace(lead, summary=summary, sources=cite(run.backends_built), advice="cpu.build", blame="package")
    if reason := ollama.passed_over(lead, evidence):
        return reason
    if run.gpus_seen and not run.gpus_seen.value:
        summary = "The engine finds no GPU that it can use, and runs on the CPU."
        lead = replace(lead, confidence="likely", summary=summary, sources=cite(run.gpus_seen, run.torch))
        lead = replace(lead, rivals=("container.no-gpu",) if evidence.machine.host.container else ())
        return unseen.with_reason(lead, evidence)
    if run.layers and not run.layers.value.on_gpu and not run.lacks_backend:
        if run.app == "ollama" or (run.context_that_fits is not None and not _fits_now(run)):
            judge = "ollama" if run.app == "ollama" else "The engine"
            summary = f"{judge} judged that not one layer fits in the GPU's free memory, so the model runs on the CPU."
            lead = _why_it_does_not_fit(run, replace(lead, confidence="likely", summary=summary))
            if run.backends_loaded or run.vram or run.vram_free or evidence.probed:
                return lead
            # It says the same where it has no GPU to judge.
            summary = (
                "ollama put no layer on the GPU, so the model runs on the CPU: it finds no GPU, or none with room."
            )
            return replace(lead, summary=summary, advice="cpu.unexplained")
        if run.layers_asked and run.layers_asked.value:
            summary = "Layers were asked for, but none was put on the GPU: the engine has no GPU that it can use."
            return replace(lead, confidence="possible", summary=summary, advice="cpu.build")
        summary = "No layer was put on the GPU, so the model runs on the CPU: it appears that none was asked for."
        return replace(lead, confidence="likely", summary=summary, advice="cpu.not-asked", blame="settings")
    if run.cpu_share and run.app != "ollama" and not run.gpu_bytes and not run.lacks_backend:
        summary = "No layer was put on the GPU, so the model runs on the CPU."
        return replace(lead, confidence="likely", summary=summary, advice="cpu.not-asked-or-unable")
    if run.cpu_share and not run.gpu_bytes and not run.backends_loaded:
        if run.context and run.context.value > _HUGE_CONTEXT:
            summary = f"The whole model runs on the CPU, perhaps as its context of {run.context.value} leaves no room."
            return replace(lead, confidence="possible", summary=summary, advice="cpu.context", blame="settings")
        if run.app == "ollama" and run.assigned:
            summary = f"ollama's runner put every layer on the CPU. {_NO_BACK_END}"
            return replace(lead, confidence="possible", summary=summary, advice="cpu.runner")
        summary = "The whole model runs on the CPU: the engine finds no GPU that it can use, or none with room."
        return replace(lead, confidence="possible", summary=summary, advice="cpu.unexplained")
    if run.cpu_share and not run.cpu_share.value and not run.backends_loaded:
        summary = "ollama placed the model on the GPU, but the GPU holds nothing, so it runs on the CPU."
        return replace(lead, confidence="likely", summary=f"{summary} {_NO_BACK_END}", advice="cpu.not-as-planned")
    if run.has_backend and not evidence.probed:
        summary = "A GPU's back end is there, but the whole model is in RAM and runs on the CPU."
        advice = "cpu.unexplained" if run.app == "ollama" else "cpu.not-asked-or-unable"
        return replace(lead, confidence="likely", summary=summary, sources=cite(run.backends_loaded), advice=advice)
    if run.lacks_backend:
        summary = "The engine loaded no back end for a GPU, so the model runs on the CPU."
    else:
        summary = "The whole model is in RAM and runs on the CPU, and nothing shows a GPU's back end in use."
    lead = replace(lead, summary=summary, sources=cite(run.backends_loaded), advice="cpu.no-backend", blame="package")
    return replace(lead, confidence="likely")


def partial_offload(evidence: Evidence) -> Lead | None:
    """The GPU holds only part of the model."""
    run, share = evidence.run, cpu_share(evidence.run)
    if share == 0:
        return experts_on_cpu(run) or _spilled(evidence)
    if share is None:
        return _card_held(run) or _many_slots(evidence)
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
    lead = Lead("engine.partial-offload", Depth.SLOW, "certain", summary, _placed(run))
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
        if _fits_now(run) or (run.context_that_fits is None and not _too_large(run)):
            return replace(lead, advice="partial.asked")
    return _why_it_does_not_fit(run, lead)


def _weights(run: Run) -> int:
    if run.model_bytes:
        return run.model_bytes.value
    return sum(fact.value for fact in (run.gpu_bytes, run.cpu_bytes) if fact)


def _fits_now(run: Run) -> bool:
    """Whether the GPU is known to have room for the whole model as it is set up."""
    return (run.context_that_fits or 0) >= (run.context.value if run.context else 1)


def _would_fit_if_freed(run: Run) -> bool:
    if run.context_if_freed is None:
        return run.vram is not None and _weights(run) < run.vram.value
    as_set_up = run.context_if_freed >= (run.context.value if run.context else 1)
    return as_set_up or bool(run.context_if_freed and not run.context_that_fits)


def _too_large(run: Run) -> bool:
    """Whether the weights alone would overfill the GPU, with nothing else on it."""
    room = run.vram or run.vram_free
    return run.context_that_fits == 0 or (room is not None and _weights(run) > room.value)


def held(run: Run) -> int:
    """The GPU's memory that other programs have, where that is more than a desktop takes."""
    if not run.vram or not run.vram_free:
        return 0
    taken = run.vram.value - run.vram_free.value
    if run.context_if_freed and not run.context_that_fits:
        return taken
    return taken if taken > max(_HELD * run.vram.value, _LEAST_HELD) else 0


def held_words(run: Run) -> str:
    who = " and ".join(holder.value for holder in run.holders) or "Something else"
    verb = "hold" if len(run.holders) > 1 else "holds"
    return f"{who} {verb} {size(held(run))} of the GPU's {size(run.vram.value if run.vram else 0)}."


def _why_it_does_not_fit(run: Run, lead: Lead) -> Lead:
    def because(advice: str, why: str, *sources: Source) -> Lead:
        return replace(lead, advice=advice, summary=f"{lead.summary} {why}", sources=(*lead.sources, *sources))

    room = run.vram or run.vram_free
    if _fits_now(run):
        return because("partial.room", "All of it would fit now.", *cite(run.vram_free))
    if held(run) and _would_fit_if_freed(run):
        return because("partial.held", held_words(run), *cite(run.vram_free, *run.holders))
    cache = f", whose cache takes {size(run.kv_bytes.value)}" if run.kv_bytes else ""
    context = f"a context of {run.context.value} tokens{cache}" if run.context else f"a context{cache}"
    long = bool(run.context and run.context.value > _LONG_CONTEXT)
    long |= bool(run.kv_bytes and room and run.kv_bytes.value > _HELD * room.value)
    if _too_large(run):
        sizes = f" ({size(_weights(run))}, for {size(room.value)})" if room else ""
        why = f"The weights alone are too large for the GPU{sizes}." + (f" It also has {context}." if long else "")
        return because("partial.weights-and-context" if long else "partial.weights", why, *cite(room))
    if run.context_that_fits:
        why = f"It has {context}; with {run.context_that_fits} the whole model would fit."
        return because("partial.context", why, *cite(run.context, run.kv_bytes))
    if long:
        return because("partial.long", f"It has {context}.", *cite(run.context, run.kv_bytes, run.slots))
    return replace(lead, advice="engine.partial-offload")


def _card_held(run: Run) -> Lead | None:
    """Before any model is placed."""
    if not held(run):
        return None
    summary = f"{held_words(run)} A model that needs more than the rest will run partly on the CPU."
    lead = Lead("engine.partial-offload", Depth.NOISE, "possible", summary, cite(run.vram_free, *run.holders))
    return replace(lead, advice="partial.held", severity="warning")


def _many_slots(evidence: Evidence) -> Lead | None:
    """ollama starts its runner with one context for each parallel request."""
    context, slots = evidence.run.context, evidence.run.slots
    if evidence.probed or evidence.run.app != "ollama" or not (context and slots):
        return None
    if slots.value < 2 or context.value <= _HUGE_CONTEXT:
        return None
    summary = f"{slots.value} parallel requests share a context of {context.value}, which may push layers to the CPU."
    lead = Lead("engine.partial-offload", Depth.NOISE, "possible", summary, cite(context, slots))
    return replace(lead, advice="partial.context", severity="warning")


def experts_on_cpu(run: Run) -> Lead | None:
    """Every layer counts as offloaded, and yet most weights are in RAM."""
    # A mapped file may count whole as the CPU's, so it takes clearly more than the GPU's share to show this.
    mostly = run.cpu_bytes and run.gpu_bytes and run.cpu_bytes.value > max(1.3 * run.gpu_bytes.value, _LEAST_EXPERTS)
    if not mostly and not run.experts_on_cpu:
        return None
    amount = f" ({size(run.cpu_bytes.value)})" if run.cpu_bytes else ""
    summary = f"Every layer is on the GPU, but some of their weights{amount}, such as a model's experts, are on the CPU"
    lead = Lead("engine.partial-offload", Depth.SLOW, "likely", f"{summary}.", _placed(run), advice="partial.experts")
    if run.experts_on_cpu:
        sources = (*lead.sources, run.experts_on_cpu.source)
        lead = replace(lead, summary=f"{summary}, as its settings ask.", sources=sources)
        if _fits_now(run):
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


def is_stale(run: Run) -> bool:
    differ = run.version and run.installed_version and run.version.value != run.installed_version.value
    return bool(differ or run.replaced)


def stale_server(evidence: Evidence) -> Lead | None:
    run = evidence.run
    if not is_stale(run):
        return None
    summary = "The server was started before the last upgrade, and still runs the old code."
    if run.version and run.installed_version:
        summary = (
            f"The server that runs is version {run.version.value}, and {run.installed_version.value} is installed."
        )
    sources = cite(run.version, run.installed_version, run.replaced)
    return Lead("engine.stale-server", Depth.NOISE, "certain", summary, sources, severity="warning")
