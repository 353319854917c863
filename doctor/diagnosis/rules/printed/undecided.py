"""For a log that shows no fault, and no model at work on a GPU either: the usual reason for pasting one like it."""

from msgspec.structs import replace

from doctor.diagnosis.rules import placement, unseen, usual
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.printed.circumstances import seen
from doctor.diagnosis.rules.printed.slow import is_last_speed
from doctor.evidence.known import GPUS_PACE, Evidence, Fact, Run, Stage
from doctor.evidence.signs import Depth, Sighting
from doctor.evidence.source import Source

_FALL_BACK_SILENTLY = ("ollama", "llama.cpp", "koboldcpp", "lm-studio", "llama-cpp-python")
_EXCERPT = 100  # lines
_SHORT_CONTEXT = 4096  # tokens
_STALLS: dict[Stage, str] = {
    "linking": "as it opens its own network connections. If it stays there, most often it took the wrong address",
    "fetching": "before it reads the weights. If it stays there, most often it is downloading them, and shows no bar",
    "reading": "while it reads the weights. If it stays there, most often the disk is slow or RAM short",
    "compiling": "after it has read the weights. If it stays there, most often it is compiling its kernels",
}
_GUESS = Lead("engine.cpu-fallback", Depth.NOISE, "possible", "", severity="info")


def usual_cause(evidence: Evidence) -> Lead | None:
    run = evidence.run
    if run.app == "vllm" and run.stopped_at and not evidence.finished:
        return _stalled(run.stopped_at, evidence)
    if not evidence.finished and (newer := unseen.newer_toolkit(evidence)):
        return newer
    if waiting := _reason_to_wait(evidence):
        return waiting
    if run.timed:
        return _only_timed(evidence, run.timed.source) if run.timed.source.line <= _EXCERPT else None
    if run.app not in _FALL_BACK_SILENTLY and not run.loading:
        return None
    if placement.cpu_share(run) is not None:
        return _only_planned(evidence)
    if request := seen(evidence, "long-request"):
        return _guess_from(request)
    sources = _signs_of_a_start(evidence)
    if not sources or evidence.finished or _only_listed_its_gpu(run):
        return None
    summary = "The log ends before it shows" if run.loading else "No failure is in this log, and it does not show"
    summary += " where the model went. If it runs slowly, most often"
    if evidence.system == "macos" and evidence.machine.host.container and not run.has_backend:
        summary += " it is in a container, which on a Mac cannot use the GPU."
        return replace(_GUESS, summary=summary, sources=(*sources, *evidence.shown("container")))
    if not _appears_to_have_a_gpu(evidence):
        summary += " it is wholly or partly on the CPU."
        return usual.on_cpu(replace(_GUESS, summary=summary, sources=sources, advice="slow.unplaced"), evidence)
    summary += " the model and its context do not fit in the GPU's memory."
    lead = replace(_GUESS, id="engine.partial-offload", summary=summary, sources=sources, advice="slow.unfitted")
    return usual.unfitted(lead, evidence) or lead


def _reason_to_wait(evidence: Evidence) -> Lead | None:
    """Healthy runs print these signs too, so they count only where nothing else does."""
    reasons = (each for each in evidence.signs if each.sign.topic == "last-resort" or _runs_on(each, evidence))
    return next(map(_guess_from, reasons), None)


def _guess_from(reason: Sighting) -> Lead:
    sign = reason.sign
    lead = replace(_GUESS, id=sign.id, sources=reason.sources, advice=sign.advice, blame=sign.blame)
    return replace(lead, summary=f"No failure is in this log. {sign.summary.replace('{}', reason.value)}")


def _runs_on(sighting: Sighting, evidence: Evidence) -> bool:
    """Three reports of its speed end the log, with no finished answer between them."""
    if sighting.sign.topic != "still-writing" or len(sighting.sources) < 3 or evidence.run.option("eager"):
        return False
    return is_last_speed(sighting, evidence) and evidence.last_alive < sighting.sources[-1].line


def _signs_of_a_start(evidence: Evidence) -> tuple[Source, ...]:
    """A stray line of an app's, or a bare command, is too little to guess from."""
    run = evidence.run
    if run.loading or run.started:
        return cite(run.loading or run.started)
    if run.layers_asked and run.app != "llama.cpp":
        return cite(run.layers_asked)
    shown = cite(run.app_shown, *evidence.gpus[:1], run.backends_loaded, run.layers_asked, run.version)
    return shown if len({source.line for source in shown}) > 1 else ()


def _stalled(stage: Fact[Stage], evidence: Evidence) -> Lead:
    lead = replace(_GUESS, id="engine.failed", sources=cite(stage))
    if (evidence.gpu_count or 0) > 1 and stage.value in ("linking", "compiling"):
        summary = "The log ends where several GPUs must first exchange data. If it stays there, suspect their link."
        return replace(lead, id="gpu.p2p", summary=summary)
    return replace(lead, summary=f"The log ends {_STALLS[stage.value]}.", advice=f"stalled.{stage.value}")


def _only_timed(evidence: Evidence, timed: Source) -> Lead | None:
    """A speed that was cut out of its log is most often thought too low, unless it is high or an idle server's."""
    run = evidence.run
    if run.app not in (*_FALL_BACK_SILENTLY, "vllm") or run.started or run.loading or run.layers or run.gpu_bytes:
        return None
    eager = run.option("eager") if run.app == "vllm" else None
    if run.speed and not 0 < run.speed.value < GPUS_PACE and not eager:
        return None
    summary = (
        "No failure is in this log, and it shows a speed, but not where the model went. If that is too low, most often"
    )
    lead = replace(_GUESS, sources=(timed,))
    if run.app == "vllm":
        summary += " eager mode keeps it from using CUDA graphs." if eager else " a setting turns the fast paths off."
        lead = replace(lead, sources=(timed, *cite(eager)))
        return replace(lead, id="engine.slow-build", summary=summary, advice="slow.pace")
    prompt, on_a_mac = seen(evidence, "long-prompt"), evidence.system == "macos"
    if prompt and on_a_mac:
        summary += f" the context is full, so that each turn reads the whole prompt again: here {prompt.value} tokens."
        sources = (timed, prompt.sources[0])
        return replace(lead, id="input.usage", summary=summary, sources=sources, advice="slow.full-context")
    if run.lacks_backend and not evidence.gpus and any(each.value[0] == "llama-bench" for each in run.commands):
        summary += " this build's code suits the CPU or the quantisation badly: the benchmark ran on the CPU alone."
        return replace(lead, id="engine.slow-build", summary=summary, advice="slow.cpu-benchmark")
    summary += " part of the work falls to the CPU."
    advice = "slow.timed-or-full" if prompt or on_a_mac else "slow.timed"
    lead = replace(lead, id="engine.partial-offload", summary=summary, advice=advice)
    return usual.slow_backend(lead, evidence) or usual.on_cpu(lead, evidence)


def _only_planned(evidence: Evidence) -> Lead | None:
    run = evidence.run
    if run.app != "ollama" or not run.cpu_share or run.layers or run.gpu_bytes or run.has_backend:
        return None
    if evidence.system == "macos" and evidence.vendor == "apple":
        summary = "No failure is in this log, and the model is on the GPU. If it runs slowly, most often the Mac swaps."
        return replace(_GUESS, id="memory.host", summary=summary, sources=cite(run.cpu_share), advice="slow.swapping")
    summary = (
        "No failure is in this log. ollama meant the model for the GPU, and says so even where the GPU's back end "
        "then does not load. If it runs slowly and the GPU holds nothing, it is on the CPU."
    )
    lead = replace(_GUESS, summary=summary, sources=cite(run.cpu_share), advice="cpu.not-as-planned")
    if run.context and run.context.value <= _SHORT_CONTEXT:
        short = f"If answers break off or miss part of the prompt, its context of {run.context.value} is too short."
        return replace(lead, summary=f"{summary} {short}", advice="cpu.not-as-planned-or-short")
    return lead


def _only_listed_its_gpu(run: Run) -> bool:
    """ollama has found its GPU, and has not begun to read a model."""
    found = run.has_backend or run.gpu_listed
    return run.app == "ollama" and bool(found) and not run.loading


def _appears_to_have_a_gpu(evidence: Evidence) -> bool:
    run = evidence.run
    # koboldcpp and llama-cpp-python are often built without Metal.
    on_metal = evidence.system == "macos" and run.app not in ("koboldcpp", "llama-cpp-python")
    some_layers = run.app == "koboldcpp" and evidence.system != "macos" and run.layers_asked
    return bool(run.has_backend or on_metal or some_layers)
