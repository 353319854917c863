"""A model that runs wholly on the CPU, and why. The facts may be a process's or a log's."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import likeliest, ollama, unseen, visibility
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.oversize import leaves_room, too_large, vision_on_a_small_card, with_projector
from doctor.diagnosis.rules.placement import HUGE_CONTEXT, cite_placement, cpu_share, fits_now, why_it_does_not_fit
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth
from doctor.evidence.source import Source

_NO_BACK_END = "Most often the runner has not loaded its back end for the GPU, whose libraries are missing or broken."
_ALL_LAYERS_BY_DEFAULT = 6000  # no earlier build of llama.cpp offloads unasked, but for Metal
_OR_NO_GPU = {None: "cpu.unseen-or-none", "cpu.no-backend": "cpu.no-backend-or-none"}


def on_cpu(evidence: Evidence) -> Lead | None:
    """The engine does not use a GPU at all."""
    run, share = evidence.run, cpu_share(evidence.run)
    if share is not None and share < 1:
        return None
    if run.app == "ollama" and evidence.shown("ipex") and share == 1 and not _runner_is_on_cpu(run):
        return _misreported(evidence)
    expected = _gpu_expected(evidence)
    # ollama comes with GPU back ends, where another engine may have been built for the CPU on purpose.
    lacking = run.lacks_backend and (expected or (run.app == "ollama" and not evidence.probed))
    cannot = _built_without_gpu(run) or run.backends_failed or lacking
    if (share is None and not cannot) or (evidence.probed and not evidence.gpus):
        return None
    lead = _on_purpose(evidence) or visibility.hidden(evidence) or _why_on_cpu(evidence)
    lead = replace(lead, sources=(*lead.sources, *cite_placement(run), *expected))
    if _model_refused(evidence):
        lead = replace(lead, depth=Depth.SLOW)
    if expected or lead.id != "engine.cpu-fallback" or lead.severity == "info":
        return lead
    # On a machine without a GPU this is as it should be.
    summary = f"{lead.summary} That is a fault only if this machine has a GPU."
    advice = _OR_NO_GPU.get(lead.advice, lead.advice)
    return replace(lead, severity="warning", confidence="possible", summary=summary, advice=advice)


def _runner_is_on_cpu(run: Run) -> bool:
    return bool(run.backends_failed or run.assigned or (run.gpu_bytes and not run.gpu_bytes.value))


def _misreported(evidence: Evidence) -> Lead:
    """IPEX-LLM's runner uses Intel's GPU, of which the server above it knows nothing."""
    run = evidence.run
    shown = (
        "Its runner did put the model on the GPU." if run.gpu_bytes else "This log does not show where the model is."
    )
    summary = f"IPEX-LLM's ollama says CPU even while it uses the GPU. {shown}"
    sources = (*cite(run.cpu_share, run.gpus_seen, run.gpu_bytes), *evidence.shown("ipex"))
    lead = Lead("engine.cpu-fallback", Depth.SLOW, "possible", summary, sources, advice="cpu.misreported")
    return replace(lead, severity="info")


def _model_refused(evidence: Evidence) -> bool:
    """That ends the run on any device, so it outranks what only keeps the GPU away."""
    printed = (each.sign for each in evidence.signs if each.voice == "printed" and not each.went_on)
    return any(sign.id.startswith("model.") and sign.depth in ("cause", "error") for sign in printed)


def _gpu_expected(evidence: Evidence) -> tuple[Source, ...]:
    """What shows that there is a GPU, or that the user asked for one."""
    run = evidence.run
    return cite(*evidence.gpus[:1], run.layers_asked if run.asks_for_layers else run.gpu_wanted)


def _built_without_gpu(run: Run) -> bool:
    return run.backends_built is not None and not run.backends_built.value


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
    unseen = run.gpus_seen if run.sees_no_gpu else None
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


def offloads_only_if_asked(run: Run) -> bool:
    """Whether this build of llama.cpp is known to leave the model on the CPU by default."""
    build = run.version.value if run.version and run.app in ("llama.cpp", None) else ""
    return build.isdecimal() and int(build) < _ALL_LAYERS_BY_DEFAULT


def _asked_in_vain(lead: Lead, run: Run) -> Lead:
    if run.has_backend and run.layers_asked and run.layers_asked.value < 0 and offloads_only_if_asked(run):
        summary = "The GPU is found, and the model runs on the CPU: this build takes a negative `-ngl` for no layers."
        return replace(lead, summary=summary, advice="placed.negative", blame="settings")
    summary = "Layers were asked for, but none was put on the GPU: the engine has no GPU that it can use."
    lead = replace(lead, confidence="possible", summary=summary, advice="cpu.build")
    if run.app != "llama-cpp-python" or run.has_backend:
        return lead
    return replace(lead, summary=f"{summary} Most often {likeliest.PLAIN_INSTALL}.", blame="package")


def _no_gpu_or_no_room(lead: Lead, evidence: Evidence) -> Lead:
    """`lead` has the start of a sentence. Some layers fit on nearly any GPU, so as a rule none was found."""
    lead = replace(lead, advice="cpu.unexplained")
    either = replace(lead, summary=f"{lead.summary}: the engine finds no GPU that it can use, or none with room.")
    if evidence.probed:
        return either
    if oversized := too_large(either, evidence):
        return replace(oversized, advice="slow.too-large")
    if evidence.run.app == "ollama" and not evidence.run.sees_no_gpu and (both := vision_on_a_small_card(evidence)):
        why = "this vision model's projector leaves so small a card no room for a layer"
        return likeliest.added(either, likeliest.Reason(why, both, "placed.projector-or-unseen"))
    if evidence.run.gpu_listed:
        full = likeliest.Reason("the GPU that it found has no room for this model's context", advice="placed.no-room")
        return likeliest.added(replace(lead, summary=f"{lead.summary}."), _in_spite_of_room(evidence) or full)
    return likeliest.added(either, likeliest.no_gpu(evidence))


def _in_spite_of_room(evidence: Evidence) -> likeliest.Reason | None:
    why = "`num_gpu` is 0, or the GPU was lost or filled after it was listed: it had ample room for this model"
    return likeliest.Reason(why, room, "placed.ample-room") if (room := leaves_room(evidence.run)) else None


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
        if evidence.shown("no-library-at-all"):
            summary = (
                "ollama loaded none of its libraries under lib/ollama, "
                "so it runs on the CPU, and without its vector instructions."
            )
        return replace(lead, summary=summary, sources=cite(run.backends_built), advice="cpu.build", blame="package")
    if reason := ollama.passed_over(lead, evidence):
        return reason
    if run.sees_no_gpu:
        summary = "The engine finds no GPU that it can use, and runs on the CPU."
        lead = replace(lead, confidence="likely", summary=summary, sources=cite(run.gpus_seen, run.torch))
        lead = replace(lead, rivals=("container.no-gpu",) if evidence.machine.host.container else ())
        return unseen.with_reason(lead, evidence)
    if run.layers and not run.layers.value.on_gpu and not run.lacks_backend:
        if run.app == "ollama" or (run.context_that_fits is not None and not fits_now(run)):
            judge = "ollama" if run.app == "ollama" else "The engine"
            summary = f"{judge} judged that not one layer fits in the GPU's free memory, so the model runs on the CPU."
            lead = why_it_does_not_fit(run, replace(lead, confidence="likely", summary=summary))
            if run.backends_loaded or run.vram or run.vram_free or evidence.probed:
                return with_projector(lead, evidence)
            # It says the same where it has no GPU to judge.
            summary = "ollama put no layer on the GPU, so the model runs on the CPU"
            return _no_gpu_or_no_room(replace(lead, summary=summary), evidence)
        if run.asks_for_layers:
            return _asked_in_vain(lead, run)
        summary = "No layer was put on the GPU, so the model runs on the CPU: it appears that none was asked for."
        return replace(lead, confidence="likely", summary=summary, advice="cpu.not-asked", blame="settings")
    if run.cpu_share and run.app != "ollama" and not run.gpu_bytes and not run.lacks_backend:
        if run.asks_for_layers and not run.has_backend:
            return _asked_in_vain(lead, run)
        summary = "No layer was put on the GPU, so the model runs on the CPU."
        if run.app == "llama-cpp-python" and not run.has_backend:
            summary += f" Most often {likeliest.PLAIN_INSTALL}, or no layer was asked for."
        return replace(lead, confidence="likely", summary=summary, advice="cpu.not-asked-or-unable")
    if run.cpu_share and not run.gpu_bytes and not run.backends_loaded:
        if run.context and run.context.value > HUGE_CONTEXT:
            summary = f"The whole model runs on the CPU, perhaps as its context of {run.context.value} leaves no room."
            return replace(lead, confidence="possible", summary=summary, advice="cpu.context", blame="settings")
        if run.app == "ollama" and run.assigned:
            summary = f"ollama's runner put every layer on the CPU. {_NO_BACK_END}"
            return replace(lead, confidence="possible", summary=summary, advice="cpu.runner")
        return _no_gpu_or_no_room(
            replace(lead, confidence="possible", summary="The whole model runs on the CPU"), evidence
        )
    if run.cpu_share and not run.cpu_share.value and not run.backends_loaded:
        summary = "ollama placed the model on the GPU, but the GPU holds nothing, so it runs on the CPU."
        return replace(lead, confidence="likely", summary=f"{summary} {_NO_BACK_END}", advice="cpu.not-as-planned")
    if run.has_backend and not evidence.probed:
        summary = "A GPU's back end is there, but the whole model is in RAM and runs on the CPU."
        lead = replace(lead, confidence="likely", summary=summary, sources=cite(run.backends_loaded))
        if run.app == "ollama":
            room = likeliest.Reason("the model and its context do not fit in the GPU's free memory")
            return likeliest.added(replace(lead, advice="placed.no-room"), _in_spite_of_room(evidence) or room)
        asked = "its back end finds no GPU" if run.asks_for_layers else "no layer was asked for"
        return likeliest.added(replace(lead, advice="cpu.not-asked-or-unable"), likeliest.Reason(asked))
    if run.lacks_backend:
        summary = "The engine loaded no back end for a GPU, so the model runs on the CPU."
    else:
        summary = "The whole model is in RAM and runs on the CPU, and nothing shows a GPU's back end in use."
    lead = replace(lead, summary=summary, sources=cite(run.backends_loaded), advice="cpu.no-backend", blame="package")
    return likeliest.added(
        replace(lead, confidence="likely"), None if evidence.probed else likeliest.no_backend(evidence)
    )
