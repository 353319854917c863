"""The likeliest reason for a run on the CPU with this app, platform and card, where a log gives none."""

import re

from msgspec import Struct
from msgspec.structs import replace

from doctor.diagnosis.rules import ollama
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import App, Evidence, Fact
from doctor.evidence.source import Source
from feed.hardware import lookup
from feed.hardware.device import Device

# The chips that the usual ROCm builds of PyTorch and ollama leave out.
UNSERVED = re.compile(r"gfx(?:8..|90[29c]|101.|103[1-7]|1103)")
PLAIN_INSTALL = "it was built without a GPU back end, as by a plain `pip install`"
_NO_DRIVER = "its back end does not reach the driver, or is for another maker's GPU"
_BY_APP: dict[App | None, str] = {
    "ollama": "its libraries for the GPU are missing, or the driver is too old or was not ready",
    "llama.cpp": _NO_DRIVER,
    "koboldcpp": _NO_DRIVER,
    "lm-studio": "the CPU's runtime is selected, or the GPU's is damaged or does not start with this driver",
    "llama-cpp-python": PLAIN_INSTALL,
    "pytorch": "the driver is too old for this build of PyTorch, or is out of its reach",
    "vllm": "the driver is out of its reach, or this build is for another maker's GPU",
    None: "its PyTorch or its engine is a build for the CPU, or the driver is out of its reach",
}


class Reason(Struct, frozen=True):
    words: str
    """They complete "Most often"."""
    sources: tuple[Source, ...] = ()
    advice: str | None = None


def added(lead: Lead, reason: Reason | None) -> Lead:
    """`lead`, with the reason after its summary."""
    if reason is None:
        return lead
    summary = f"{lead.summary} Most often {reason.words}."
    return replace(lead.citing(*reason.sources), summary=summary, advice=reason.advice or lead.advice)


def no_gpu(evidence: Evidence) -> Reason | None:
    """Why the engine finds no GPU."""
    run = evidence.run
    if found := integrated_left_out(evidence):
        return found
    if evidence.machine.host.container:
        if run.app == "ollama" and evidence.vendor == "amd":
            if evidence.shown("rocm-image") and evidence.shown("given-kfd"):
                return _of_a_radeon(evidence)
            return Reason("the container is not of the image for ROCm, or was not given /dev/kfd and /dev/dri")
        if run.app == "llama-cpp-python" and not run.has_backend:
            return Reason(f"{PLAIN_INSTALL}, or the container was not given the GPU")
        if given := evidence.shown("given-gpu"):
            return Reason("the container has lost the GPU that it was given, or the driver does not suit it", given)
        return Reason("the container was not given the GPU, or has lost it")
    if run.app == "vllm":
        # Its usual build is for NVIDIA's GPUs alone, whatever the machine has.
        return Reason(_BY_APP["vllm"])
    if run.app == "lm-studio" and (found := _of_lm_studio(evidence)):
        return found
    if evidence.system == "macos":
        if evidence.vendor == "apple":
            return Reason("this is an x86 build under Rosetta, or one without Metal")
        return Reason("this is an Intel Mac, or an x86 build under Rosetta")
    if run.app == "llama-cpp-python" and not run.has_backend:
        return Reason(PLAIN_INSTALL)
    if run.app == "ollama" and (found := _packaged(evidence)):
        return found
    if evidence.vendor == "amd":
        return _of_a_radeon(evidence)
    if evidence.vendor == "intel" and (off := evidence.shown("vulkan-off")):
        return Reason("that is because Vulkan is off, which is ollama's only way to Intel's GPUs", off)
    if evidence.vendor == "intel":
        return Reason("its back end for Intel's GPUs is missing or switched off")
    if evidence.vendor == "nvidia" and run.app == "ollama":
        return _of_ollamas_cuda(evidence)
    if run.app == "llama.cpp" and not run.backends_loaded:
        return Reason("the build has no back end for it")
    if run.app == "llama.cpp" and run.lacks_backend and run.gpus_seen_by == "flags":
        return no_backend(evidence)
    return Reason(_BY_APP[run.app]) if run.app in _BY_APP else None


def no_backend(evidence: Evidence) -> Reason | None:
    """Why the engine loads no back end for a GPU."""
    run = evidence.run
    if built := evidence.shown("host-buffer"):
        return Reason("its back end is there, and does not reach the GPU or was given no layers", built)
    if run.app == "llama-cpp-python":
        return Reason(PLAIN_INSTALL)
    if run.app == "lm-studio":
        return Reason("the CPU's runtime is selected")
    if run.app == "koboldcpp":
        if run.backends_named:
            return Reason("this build lacks the one that was chosen", cite(run.backends_named))
        return Reason("none was chosen")
    if run.app != "ollama":
        if evidence.system == "windows" and evidence.vendor == "nvidia":
            return Reason("this is a build for the CPU, or a CUDA build without its cudart DLLs")
        return Reason("this is a build for the CPU, or its back end lacks a library that it needs")
    if not run.gpu_listed and (evidence.machine.host.container or evidence.system == "macos"):
        return no_gpu(evidence)
    if built := evidence.shown("from-source"):
        return Reason("it was built from source where the GPU's toolkit was not found", built)
    missing = "its GPU libraries under lib/ollama are missing or do not load, as after a partial install or update"
    return _packaged(evidence) or unserved(evidence) or Reason(missing)


def integrated_left_out(evidence: Evidence) -> Reason | None:
    """The only GPU is the processor's own, which a recent ollama uses only if it is told to."""
    run, own = evidence.run, evidence.shown("own-graphics")
    if run.app != "ollama" or not own or evidence.shown("card", "igpu-on") or evidence.vendor == "nvidia":
        return None
    # AMD's driver gives a card that it does not know the same plain name.
    if any(not lookup.about(gpu.value.arch).integrated for gpu in evidence.radeons):
        return None
    if run.gpu_listed or not (evidence.shown("igpu-off") or ollama.is_strict(run)):
        return None
    return Reason("that is because this version leaves integrated graphics unused", own, "cpu.integrated-unseen")


def _packaged(evidence: Evidence) -> Reason | None:
    if not (system := evidence.shown("packages-apart")) or evidence.machine.host.container or unserved(evidence):
        return None
    if evidence.shown("own-install"):
        return None
    if package := evidence.shown("gpu-package"):
        return Reason("the distribution's package of GPU libraries does not match this ollama or the driver", package)
    return Reason("this is the distribution's plain package, which has no GPU libraries", system)


def unserved_chip(evidence: Evidence) -> Fact[Device] | None:
    """The first Radeon, if ROCm leaves out every one."""
    radeons = evidence.radeons
    return radeons[0] if radeons and all(UNSERVED.fullmatch(gpu.value.arch) for gpu in radeons) else None


def unserved(evidence: Evidence) -> Reason | None:
    """Every Radeon is one that ROCm leaves out, and no override passes it off as another."""
    if evidence.vendor != "amd" or not (chip := unserved_chip(evidence)):
        return None
    if "HSA_OVERRIDE_GFX_VERSION" in evidence.machine.env and evidence.system != "windows":
        return None
    return Reason(f"its ROCm has no code for this Radeon ({chip.value.arch})", cite(chip))


def _of_a_radeon(evidence: Evidence) -> Reason:
    radeons = [gpu.value.arch for gpu in evidence.radeons]
    if evidence.run.app == "ollama" and radeons and all(lookup.about(arch).integrated for arch in radeons):
        return Reason("it passes over integrated graphics, or its ROCm does not serve this chip or suit the driver")
    either = "ROCm does not serve this Radeon, or the build's ROCm libraries are missing or do not suit the driver"
    return unserved(evidence) or Reason(either)


def _of_ollamas_cuda(evidence: Evidence) -> Reason:
    driver = evidence.shown("smi", "driver")[:1]
    if evidence.machine.host.wsl:
        return Reason("the server does not reach the Windows driver's libraries in /usr/lib/wsl/lib, or lacks its own")
    if not driver and ollama.is_strict(evidence.run) and ollama.has_an_old_card(evidence):
        return Reason("the driver is older than the 570 that this version needs for so old a card")
    if evidence.system == "windows":
        old = "" if driver else ", or the driver is too old for them"
        return Reason(f"its CUDA libraries are missing or do not load, as after an update that broke off{old}", driver)
    if driver:
        early = "the server started before the driver was ready, or a suspend left nvidia_uvm stale"
        return Reason(f"its CUDA libraries are missing or do not load, {early}", driver)
    return Reason("the driver is missing or was not ready when the server started, or its CUDA libraries are missing")


def _of_lm_studio(evidence: Evidence) -> Reason | None:
    if (runtime := evidence.shown("cuda-12-runtime")) and ollama.has_an_old_card(evidence):
        return Reason("its CUDA 12 runtime is selected, which leaves out so old a card", runtime, "runtime.plain-cuda")
    if evidence.system == "macos":
        return Reason("its runtimes were damaged in an update")
    if not evidence.shown("failed-survey"):
        return None
    if evidence.vendor == "amd":
        return unserved(evidence) or Reason("the ROCm that its runtime brings does not suit this Radeon or its driver")
    if evidence.system == "linux":
        return Reason("CUDA does not start, as after a suspend or a driver update, or the runtime lacks a library")
    return Reason("the GPU's runtime is damaged, or does not start with this driver")
