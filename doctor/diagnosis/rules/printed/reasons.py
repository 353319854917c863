"""Why an engine uses no GPU where no message says so: the build, the container or the card that the log shows."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from doctor.diagnosis.rules import fallback
from doctor.diagnosis.rules.leads import Lead
from doctor.diagnosis.rules.printed.no_gpu import served_radeons
from doctor.diagnosis.rules.printed.platforms import RYZEN_AI, instead, shown_by
from doctor.evidence.known import Evidence

_BEFORE_MAXWELL = re.compile(r"sm_[23].")
_WITHOUT_A_REASON = (None, "cpu.unexplained", "cpu.unseen-or-none", "cpu.no-backend", "cpu.no-backend-or-none")


def with_reason(leads: Sequence[Lead], evidence: Evidence) -> Sequence[Lead]:
    """The leads, after the reason for the deepest of them that gives none."""
    if evidence.probed:
        return leads
    unexplained = (lead for lead in (*leads, fallback.on_cpu(evidence)) if lead and _gives_no_reason(lead))
    if not (unseen := min(unexplained, key=lambda lead: lead.depth, default=None)):
        return leads
    reason = next(filter(None, (rule(unseen, evidence) for rule in _WHY_UNSEEN)), None)
    return (reason, *leads) if reason else leads


def _gives_no_reason(lead: Lead) -> bool:
    """It says only that the model is on the CPU, that no GPU was found, or that no back end for one was loaded."""
    return lead.id == "engine.cpu-fallback" and lead.advice in _WITHOUT_A_REASON and lead.blame != "settings"


def _no_folder(lead: Lead, evidence: Evidence) -> Lead | None:
    run = evidence.run
    if not evidence.shown("no-gpu-folder") or evidence.system == "macos" or run.has_backend or run.gpu_listed:
        return None
    summary = "This ollama has no folder of GPU libraries under lib/ollama, so it can find no GPU and runs on the CPU."
    if lead.severity == "warning":
        summary += " That is a fault only if this machine has one."
    found = replace(lead, summary=summary, rivals=(), advice="cpu.no-libraries", blame="package")
    return shown_by(found, evidence, "no-gpu-folder")


def _dropped(lead: Lead, evidence: Evidence) -> Lead | None:
    """ollama starts a runner on each GPU that it lists, and drops those on which that fails."""
    dropped = evidence.shown("dropped")
    if not dropped or evidence.vendor not in ("amd", "nvidia") or evidence.run.gpu_listed:
        return None
    lead, radeons = replace(lead.citing(*dropped), rivals=()), evidence.radeons
    if evidence.vendor == "nvidia":
        summary = (
            "CUDA fails as ollama tries the GPU, so it runs on the CPU. Most often the driver is too old for its "
            "libraries, they have no code for the card, or the card's memory is full."
        )
        return replace(lead, summary=summary, advice="device.dropped")
    if radeons and evidence.system != "windows" and all(RYZEN_AI.fullmatch(gpu.value.arch) for gpu in radeons):
        summary = (
            "ROCm fails as ollama tries this Ryzen AI's graphics, so it runs on the CPU. "
            "Most often the kernel or its firmware does not go with ollama's ROCm."
        )
        return replace(instead(lead, "driver.crash", summary, "rocm.dropped"), rivals=("rocm.unsupported-gfx",))
    summary = "ROCm fails as ollama tries the Radeon, so it runs on the CPU. Most often it has no code for that chip."
    return replace(instead(lead, "rocm.unsupported-gfx", summary), rivals=("driver.too-old",))


def _vllm_on_amd(lead: Lead, evidence: Evidence) -> Lead | None:
    if evidence.run.app != "vllm" or evidence.vendor != "amd" or evidence.machine.host.container:
        return None
    summary = "vLLM finds no AMD GPU. Most often this is its usual build, for NVIDIA's, or amdsmi is not installed."
    return replace(lead, summary=summary, advice="rocm.vllm", blame="package")


def _gpu_build(lead: Lead, evidence: Evidence) -> Lead | None:
    """llama.cpp's releases pass over a back end that does not load, without a word."""
    run, named = evidence.run, evidence.run.backends_named
    if run.app != "llama.cpp" or not named or run.has_backend or run.backends_built:
        return None
    lead = replace(lead.citing(named.source), rivals=())
    if named.value == {"vulkan"}:
        summary = (
            "This is a Vulkan build, and it finds no GPU: most often the GPU's Vulkan driver is missing or broken "
            "where it runs, or it may not open the device."
        )
        return replace(lead, summary=summary, advice="backend.vulkan")
    if named.value == {"cuda"}:
        summary = (
            "This is meant to be a CUDA build, and its back end is not in use: most often it does not find the CUDA "
            "runtime's libraries, or a driver that is new enough."
        )
        return replace(lead, summary=summary, advice="backend.cuda")
    return None


def _was_given(lead: Lead, evidence: Evidence) -> Lead | None:
    if not (evidence.machine.host.container and evidence.shown("given-gpu")) or evidence.vendor in ("amd", "intel"):
        return None
    if evidence.machine.host.jetson or not evidence.run.sees_no_gpu:
        return None
    summary = (
        "The container is started with the GPU, and the engine finds none in it. Most often the container has lost "
        "its devices, nvidia_uvm was not loaded, or the host's driver is too old for the image."
    )
    return shown_by(replace(lead, summary=summary, advice="container.given"), evidence, "given-gpu")


def _through_venus(lead: Lead, evidence: Evidence) -> Lead | None:
    run = evidence.run
    if not evidence.shown("venus") or run.has_backend or run.app not in ("llama.cpp", "llama-cpp-python"):
        return None
    summary = "It runs on the CPU: this Linux guest reaches the GPU only through Vulkan, and shows no such back end."
    return shown_by(replace(lead, summary=summary, rivals=(), advice="cpu.venus", blame="package"), evidence, "venus")


def _in_a_macs_container(lead: Lead, evidence: Evidence) -> Lead | None:
    if evidence.system != "macos" or not evidence.machine.host.container or evidence.run.has_backend:
        return None
    summary = "It runs on the CPU because it is in a container on a Mac, which cannot reach the Mac's GPU."
    found = replace(lead, confidence="likely", summary=summary, rivals=(), advice="container.on-a-mac")
    return shown_by(found, evidence, "container")


def _from_homebrew(lead: Lead, evidence: Evidence) -> Lead | None:
    if not evidence.shown("linuxbrew") or evidence.run.has_backend:
        return None
    summary = "This is Homebrew's build for Linux, which has no back end for CUDA or ROCm, so it runs on the CPU."
    found = replace(lead, confidence="likely", summary=summary, advice="build.homebrew", blame="package")
    return shown_by(found, evidence, "linuxbrew")


def _ollama_has_no_gpu(evidence: Evidence) -> bool:
    """And not one without room for the model."""
    run = evidence.run
    return run.app == "ollama" and (run.sees_no_gpu or run.lacks_backend)


def _on_a_jetson(lead: Lead, evidence: Evidence) -> Lead | None:
    if not (_ollama_has_no_gpu(evidence) and evidence.machine.host.jetson):
        return None
    summary = "ollama runs on this Jetson's CPU. Most often it lacks JetPack's libraries, or cannot tell the JetPack."
    return shown_by(replace(lead, summary=summary), evidence, "jetson")


def _card_too_old(lead: Lead, evidence: Evidence) -> Lead | None:
    cards = [gpu for gpu in evidence.gpus if gpu.value.vendor == "nvidia"]
    if evidence.run.app != "ollama" or not cards or not all(_BEFORE_MAXWELL.fullmatch(gpu.value.arch) for gpu in cards):
        return None
    summary = f"ollama runs on the CPU: its CUDA libraries have no code for a card as old as {cards[0].value.arch}."
    return instead(lead.citing(cards[0].source), "arch.no-kernel-image", summary)


def _served_radeon(lead: Lead, evidence: Evidence) -> Lead | None:
    served = served_radeons(evidence)
    if not (_ollama_has_no_gpu(evidence) and served) or evidence.vendor != "amd" or evidence.machine.host.container:
        return None
    summary = (
        "ROCm serves this Radeon, and yet ollama runs on the CPU. Most often its ROCm libraries are not installed, "
        "or its user may not open the GPU."
    )
    return replace(lead.citing(served[0].source), summary=summary, advice="rocm.not-installed")


# The first that answers gives the reason.
_WHY_UNSEEN = (
    *(_through_venus, _in_a_macs_container, _from_homebrew, _no_folder, _card_too_old, _dropped, _on_a_jetson),
    *(_served_radeon, _vllm_on_amd, _gpu_build, _was_given),
)
