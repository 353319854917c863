"""Why a run is slow, other than for where its model is."""

from msgspec.structs import replace

from doctor.diagnosis.rules import ollama
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.offload import experts_on_cpu
from doctor.diagnosis.rules.placement import cpu_share
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth

_MANY_THREADS = 48
_MOSTLY = 0.5  # of the model
_VECTORS = {"avx", "avx2", "asimd"}


def slow_build(evidence: Evidence) -> Lead | None:
    """The build lacks this CPU's vector instructions, and the CPU has work to do."""
    run, present = evidence.run, evidence.machine.host.cpu_features
    if not run.cpu_features or _cpu_is_idle(run):
        return None
    used = run.cpu_features.value
    if present is None:
        if used & _VECTORS:
            return None
        summary = "The build uses no AVX or NEON instructions, which makes it several times slower on the CPU."
        lead = Lead("engine.slow-build", Depth.SLOW, "possible", summary, cite(run.cpu_features))
        return replace(lead, severity="warning")
    best = next((name for name in ("avx2", "avx") if name in present), None)
    if best is None or best in used:
        return None
    summary = f"This CPU has {best.upper()}, and the build does not use it, which makes it much slower on the CPU."
    return Lead("engine.slow-build", Depth.SLOW, "certain", summary, cite(run.cpu_features))


def _cpu_is_idle(run: Run) -> bool:
    return cpu_share(run) == 0 and not experts_on_cpu(run)


def wrong_gpu(evidence: Evidence) -> Lead | None:
    integrated = evidence.run.integrated
    if cpu_share(evidence.run) == 1:
        return None
    if not integrated:
        return _left_to_vulkan(evidence)
    summary = f"The engine uses {integrated.value}, which appears to be the processor's own, and slower than the card."
    lead = Lead("engine.partial-offload", Depth.SLOW, "likely", summary, cite(integrated), advice="slow.integrated")
    return replace(lead, severity="warning")


def _left_to_vulkan(evidence: Evidence) -> Lead | None:
    """ollama lists a card once, under CUDA if that works."""
    run, listed = evidence.run, evidence.run.gpu_listed
    if evidence.probed or not listed or listed.value != "Vulkan" or "NVIDIA" not in listed.source.text:
        return None
    if evidence.shown("cuda-listed") or run.at_a_gpus_pace or ollama.LIBRARY in evidence.machine.env:
        return None
    if evidence.machine.env.get("CUDA_VISIBLE_DEVICES") == "-1":
        # That is how one chooses Vulkan.
        return None
    summary = (
        "ollama reaches this NVIDIA card only through Vulkan, which is slower than CUDA. "
        "Most often the driver is too old for its CUDA libraries, or they are missing."
    )
    lead = Lead("engine.slow-build", Depth.SLOW, "likely", summary, cite(listed), advice="placed.on-vulkan")
    return replace(lead, severity="warning")


def too_many_threads(evidence: Evidence) -> Lead | None:
    """ggml's threads spin while they wait for each other, so one that has no core holds up all."""
    run = evidence.run
    threads, cpus = run.threads, run.cpus
    if not threads or (evidence.probed and _cpu_is_idle(run)):
        return None
    sources = cite(threads, cpus)
    lead = Lead("engine.slow-build", Depth.SLOW, "likely", "", sources, advice="slow.threads", blame="settings")
    if cpus and threads.value > cpus.value:
        summary = (
            f"It runs {threads.value} threads, and can run only {cpus.value} at once, so they spend their time waiting."
        )
        return replace(lead, summary=summary, severity="warning")
    share = cpu_share(run)
    if evidence.probed or threads.value < _MANY_THREADS or (run.has_backend if share is None else share < _MOSTLY):
        return None
    summary = f"It runs {threads.value} threads. Where it may use fewer cores, that is far slower than a few threads."
    return replace(lead, depth=Depth.NOISE, confidence="possible", summary=summary, severity="warning")


def slower_version(evidence: Evidence) -> Lead | None:
    """A report that compares two versions' speeds."""
    if not (slowdown := evidence.slowdown):
        return None
    old, new = slowdown.old, slowdown.new
    speeds = f"{new.speed:.4g} tokens a second against {old.speed:.4g}"
    summary = f"Version {new.version} is slower than {old.version}, at {speeds}: a regression in the engine."
    if not old.version[0].isdecimal():
        summary = f"It is slower than before, at {speeds}: most often a regression in the engine's new version."
    lead = Lead("engine.bug", Depth.SLOW, "likely", summary, (*old.sources, *new.sources), advice="slow.since")
    return replace(lead, severity="warning")
