"""Signs that a run is slow or without its GPU, weighed against what the log says of where the model is."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import fallback, offload, placement, unseen, usual
from doctor.diagnosis.rules.leads import Lead, Weigher
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Depth, Sighting

_CRAWL = 4  # tokens a second
_FULL = 0.9  # of the context
_FEW_ACCEPTED = 20  # per cent of the drafted tokens
_OF_A_PACE = ("pace", "likely-on-cpu", "repeated")


def _without_gpu(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """As a rule the program goes on without it. Where it gives up instead, that is the cause of its end."""
    cause = fallback.on_cpu(evidence) if sighting.raised else None
    if cause is None:
        return None
    summary = re.sub(r", (?:so it|and) runs on the CPU", ", and gives up", cause.summary)
    return replace(cause, depth=min(cause.depth, Depth.SYMPTOM), summary=summary)


def _no_platform(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """One process of several may say so, and the server start all the same."""
    return replace(lead, severity="warning") if evidence.finished else unseen.with_usual_reason(lead, evidence)


def _only_if_unplaced(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A hint at where the model goes. Lines that say where it went are better."""
    if placement.cpu_share(evidence.run) is not None or fallback.on_cpu(evidence):
        return None
    return replace(lead, severity="warning")


def _unless_few_asked(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Such a hint, which blames the GPU's memory, where the command leaves layers on the CPU by itself."""
    asked = evidence.run.layers_asked
    return None if asked and 0 <= asked.value < usual.MOST_LAYERS else _only_if_unplaced(lead, sighting, evidence)


def _likely_on_cpu(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Such a hint, where it gives no reason."""
    hint = _only_if_unplaced(lead, sighting, evidence)
    return usual.on_cpu(hint, evidence) if hint else None


def _beside_the_gpu(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Work that falls to the CPU, which is worth a word only where the layers are on the GPU."""
    if placement.cpu_share(evidence.run) != 0 or offload.partial_offload(evidence):
        return None
    return replace(lead, severity="warning")


def _cache_in_ram(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """The line may be of another load than the one whose layers were counted."""
    cache = evidence.run.kv_bytes
    return _beside_the_gpu(lead, sighting, evidence) if cache and cache.source in lead.sources else None


def _unless_on_gpu(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A reason to fall to the CPU. It is the cause where that is seen to happen, and no matter where it does not."""
    if placed := fallback.on_cpu(evidence):
        return replace(lead, severity=placed.severity) if placed.severity != "info" else None
    on_gpu = evidence.run.gpu_bytes or (evidence.run.layers and evidence.run.app != "ollama")
    return None if on_gpu else replace(lead, severity="warning")


def _estimate(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """What the app expects a load to take, in GB, beside what is free."""
    free = evidence.run.vram_free
    if not free or float(sighting.value) * 1e9 <= free.value:
        return None
    return _only_if_unplaced(lead.citing(free.source), sighting, evidence)


def _no_estimate(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """The estimate is not needed where a GPU's library is loaded and given a number of layers."""
    asked = evidence.run.layers_asked
    return None if evidence.run.has_backend and asked and asked.value > 0 else _unless_on_gpu(lead, sighting, evidence)


def _for_a_card(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A lack of GPU libraries, which is as it should be on a Mac and without a GPU."""
    if evidence.vendor not in ("nvidia", "amd") or evidence.system == "macos":
        return None
    if evidence.run.has_backend or fallback.on_cpu(evidence):
        return None
    return _unless_on_gpu(lead, sighting, evidence)


def _for_a_radeon(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Versions that spell it `rocm` list the card by its driver, whether or not they have libraries for it."""
    listed = evidence.run.gpu_listed
    if not listed or listed.value != "rocm" or evidence.run.has_backend:
        return None
    return _unless_on_gpu(lead.citing(listed.source), sighting, evidence)


def _unless_on_cpu(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    return None if fallback.on_cpu(evidence) else replace(lead, severity="warning")


def _pace(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    share, pace = placement.cpu_share(evidence.run), float(sighting.value)
    if share is None and not fallback.on_cpu(evidence):
        on_a_card = evidence.vendor in ("nvidia", "amd") or evidence.run.layers_asked
        hint = _likely_on_cpu(lead, sighting, evidence) if 0 < pace < _CRAWL or (pace and on_a_card) else None
        return (usual.slow_backend(hint, evidence) or hint) if hint else None
    if share != 0 or not 0 < pace < _CRAWL or offload.partial_offload(evidence):
        return None
    summary = f"It answers at {sighting.value} tokens a second, though every layer is on the GPU."
    summary += " As a rule its memory overflows into RAM, or the back end leaves part of this model to the CPU."
    return replace(lead, id="engine.partial-offload", summary=summary, advice="slow.on-gpu", severity="warning")


def _repeated(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Once is no fault: a low average, say, may cover a time that was mostly idle."""
    return replace(lead, severity="warning") if len(sighting.sources) > 1 else None


def _unless_crawling(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """A reason to wait, which matters less where the model is on the CPU or every token is slow."""
    paces = (each for each in evidence.signs if each.sign.topic in _OF_A_PACE and each.value)
    crawls = any(each.sign.topic != "pace" or float(each.value) < _CRAWL for each in paces)
    if crawls or placement.cpu_share(evidence.run) or fallback.on_cpu(evidence):
        lead = replace(lead, depth=Depth.NOISE, confidence="possible")
    return replace(lead, severity="warning")


def _gave_up(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """A model on the CPU explains a client's timeout, and takes its place. It does not explain a crash."""
    slow = fallback.on_cpu(evidence) or offload.partial_offload(evidence)
    if not slow or slow.severity != "error":
        return lead
    depth = lead.depth if lead.depth < Depth.CRASH else Depth.FAILURE
    summary = f"{slow.summary} The client stopped waiting for it."
    return replace(slow.citing(*lead.sources), depth=min(slow.depth, depth), summary=summary)


def _timed_out(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """A request that fails after a round time. A model on the CPU explains it, with a GPU in the machine or without."""
    slow = fallback.on_cpu(evidence)
    if not slow or slow.severity != "warning":
        return _unless_crawling(lead, sighting, evidence)
    summary = f"A client stopped waiting for a slow answer. {slow.summary}"
    return replace(slow.citing(*lead.sources), depth=Depth.FAILURE, summary=summary)


def _drafts(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """The rate goes with the text, so only the latest counts."""
    return replace(lead, severity="warning") if float(sighting.value) < _FEW_ACCEPTED else None


def _full_context(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    used, whole = map(int, sighting.value.split("/"))
    return _unless_crawling(lead, sighting, evidence) if 0 < _FULL * whole <= used <= whole else None


def is_last_speed(sighting: Sighting, evidence: Evidence) -> bool:
    """No other speed and no answer follows it."""
    timed = evidence.run.timed
    return bool(timed and timed.source.line <= sighting.sources[0].line) and not sighting.outlived


def _last_speed(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    return replace(lead, severity="warning") if is_last_speed(sighting, evidence) else None


def _no_layers_asked(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    run = evidence.run
    old_name = any(command.value[0][1:] in ("main", "server") for command in run.commands)
    old_build = fallback.offloads_only_if_asked(run)
    if (
        run.app not in ("llama.cpp", None)
        or run.layers_asked
        or evidence.vendor in (None, "apple")
        or not (old_name or old_build)
    ):
        return None
    return _only_if_unplaced(lead, sighting, evidence)


def _settings(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A setting that may keep the GPU away, in a paste that ends before any is found."""
    run = evidence.run
    if run.vram or run.vram_free or run.backends_loaded or run.gpu_listed or evidence.finished:
        return None
    return _only_if_unplaced(lead, sighting, evidence)


def _complaint(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """What a person says of the run counts where the program's own lines do not tell. A plan for the GPU does not."""
    run = evidence.run
    if run.gpu_bytes or fallback.on_cpu(evidence) or offload.partial_offload(evidence) or not run.app:
        return None
    planned = run.app == "ollama" and placement.cpu_share(run) == 0 and lead.advice == "cpu.unexplained"
    lead = usual.on_cpu(replace(lead, severity="warning"), evidence)
    return replace(lead, advice="cpu.not-as-planned") if planned else lead


def _for_amd(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Slurm sets it for every job, so it counts only once a runner is started and shows no GPU."""
    run = evidence.run
    if run.gpu_listed and run.gpu_listed.value == "CUDA":
        # Later versions spell it so, and find the card through the back end itself.
        return None
    started = run.layers or run.loading or run.runner_started
    if evidence.vendor != "nvidia" or not started or run.backends_loaded or run.gpu_bytes or run.gpus_seen:
        return None
    return replace(lead, severity="warning", values={"name": sighting.value})


TOPICS: dict[str, Weigher] = {
    "no-gpu-code": _without_gpu,
    "gpu-not-found": _without_gpu,
    "no-platform": _no_platform,
    "only-if-unplaced": _only_if_unplaced,
    "likely-on-cpu": _likely_on_cpu,
    "beside-the-gpu": _beside_the_gpu,
    "cache-in-ram": _cache_in_ram,
    "unless-on-gpu": _unless_on_gpu,
    "unless-few-asked": _unless_few_asked,
    "estimate": _estimate,
    "no-estimate": _no_estimate,
    "for-a-card": _for_a_card,
    "for-a-radeon": _for_a_radeon,
    "unless-on-cpu": _unless_on_cpu,
    "pace": _pace,
    "repeated": _repeated,
    "unless-crawling": _unless_crawling,
    "gave-up": _gave_up,
    "timed-out": _timed_out,
    "drafts": _drafts,
    "full-context": _full_context,
    "last-speed": _last_speed,
    "no-layers-asked": _no_layers_asked,
    "complaint": _complaint,
    "amds-variable": _for_amd,
    "gpu-setting": _settings,
}
