"""Suspects that no message names: what a failure means on a Jetson, a Radeon or NixOS, or under SYCL or MIG.

Each takes the depth of the failure that it explains, so whatever states a deeper cause still wins.
"""

import re
from collections.abc import Sequence
from itertools import product

from msgspec.structs import replace

from doctor.diagnosis.rules import fallback
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.likeliest import UNSERVED
from doctor.evidence.known import Evidence, Fact
from doctor.evidence.signs import Confidence, Depth
from feed.base.findings import FindingId
from feed.hardware import lookup
from feed.hardware.device import Device
from feed.hardware.gpus import GFX_GENERICS

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_UNEXPLAINED = ("engine.bug", "engine.failed", "engine.wrong-result", "driver.crash", "driver.hang")
_NO_ROCM = ("rocm.permission", "driver.not-loaded", "container.no-gpu")
_NO_DRIVER = ("driver.missing", "driver.not-loaded", "driver.open-module-required")
_NO_CUDA = ("device.hidden", "driver.uvm", "container.no-gpu", "engine.cpu-fallback")
RYZEN_AI = re.compile(r"gfx115.")
_OTHER_CUDA = r"cublas|(?:resource allocation|internal operation) failed|no kernel image|waiting for llama|\b801\b"


def reconsidered(leads: Sequence[Lead], evidence: Evidence) -> Sequence[Lead]:
    """The leads, with the first suspect in place of the failure that it explains. Empty if there is no suspect."""
    rules = [_not_for_jetpack] if evidence.machine.host.jetson else []
    if evidence.shown("no-slice", "slice"):
        rules.append(_in_mig)
    if evidence.shown("cluster") and not evidence.shown("job-has-a-gpu", "smi", "dropped", "no-gpu-folder"):
        rules.append(_outside_a_gpu_job)
    if evidence.shown("pod-has-a-gpu"):
        rules.append(_in_a_gpu_pod)
    if evidence.shown("nixos"):
        rules.append(_on_nixos)
    if evidence.system == "windows" and evidence.shown("bitsandbytes"):
        rules.append(_made_for_linux)
    if evidence.vendor == "amd":
        rules += [_rocm_in_wsl, _unheeded_override, _malformed_override, _wrong_override]
        rules += [_integrated_too, _unserved, _on_ryzen]
    if evidence.vendor == "intel":
        rules.append(_in_sycl)
    if evidence.probed or not rules:
        return ()
    failures = [lead for lead in (*leads, fallback.on_cpu(evidence)) if lead and lead.severity == "error"]
    for rule, failure in product(rules, sorted(failures, key=lambda lead: lead.depth)):
        if failure.sources and (suspect := rule(failure, evidence)):
            return (suspect, *(lead for lead in leads if lead.id != failure.id or lead.depth < failure.depth))
    return ()


def instead(lead: Lead, id: FindingId, summary: str, advice: str | None = None) -> Lead:
    rivals = (lead.id,) if lead.id not in (id, "engine.failed", "engine.cpu-fallback") else ()
    confidence: Confidence = "possible" if lead.confidence == "possible" else "likely"
    return Lead(id, lead.depth, confidence, summary, lead.sources, rivals, advice)


def shown_by(lead: Lead, evidence: Evidence, name: str, *gpus: Fact[Device]) -> Lead:
    return replace(lead, sources=(*lead.sources, *evidence.shown(name), *cite(*gpus)))


def _finds_none(lead: Lead, evidence: Evidence) -> bool:
    unseen = evidence.run.sees_no_gpu and not evidence.run.backends_built
    return lead.advice == "rocm.unseen" or bool(unseen and lead.id == "engine.cpu-fallback")


def _not_for_jetpack(lead: Lead, evidence: Evidence) -> Lead | None:
    short = any("NvMap" in source.text for each in evidence.signs for source in each.sources)
    if short or not any(re.search(_OTHER_CUDA, source.text, re.I) for source in lead.sources):
        return None
    summary = "CUDA fails on a Jetson, most often because the build or its cuBLAS is for Arm servers, not for JetPack."
    return shown_by(instead(lead, "arch.no-kernel-image", summary, "arch.jetpack"), evidence, "jetson")


def _in_mig(lead: Lead, evidence: Evidence) -> Lead | None:
    if lead.id not in _NO_CUDA or lead.confidence == "certain" or lead.blame == "package":
        return None
    if evidence.shown("no-slice"):
        summary = "The GPU is in MIG mode and has no slice, so CUDA has no device to use."
        found = replace(instead(lead, "device.hidden", summary, "device.mig"), confidence="likely")
        return shown_by(found, evidence, "no-slice")
    if lead.id != "engine.cpu-fallback" or evidence.run.app != "ollama":
        return None
    summary = "ollama finds no GPU, and this one is split by MIG, whose slices some of its versions pass over."
    return shown_by(replace(lead, summary=summary, advice="device.slice"), evidence, "slice")


def _outside_a_gpu_job(lead: Lead, evidence: Evidence) -> Lead | None:
    """A scheduler shuts a job out of the cards that it has not asked for, and a login node has none."""
    unseen = lead.id in _NO_DRIVER or lead.advice == "device.unseen" or _finds_none(lead, evidence)
    if not unseen or lead.confidence == "certain" or lead.blame:
        return None
    summary = "No GPU is found on a cluster, most often because this is no job that has asked for one."
    return shown_by(instead(lead, "device.hidden", summary, "device.no-job"), evidence, "cluster")


def _in_a_gpu_pod(lead: Lead, evidence: Evidence) -> Lead | None:
    """Some clusters mount the driver's libraries in a folder that only NVIDIA's own images search."""
    no_platform = evidence.run.app == "vllm" and (lead.advice == "device.none-given" or _finds_none(lead, evidence))
    if not no_platform or "/usr/local/nvidia/lib" in evidence.machine.env.get("LD_LIBRARY_PATH", ""):
        return None
    summary = "The pod has a GPU, and vLLM finds none: most often the driver's libraries are not on its library path."
    found = replace(instead(lead, "loader.missing-library", summary, "library.in-a-pod"), rivals=("container.no-gpu",))
    return shown_by(replace(found, blame="machine"), evidence, "pod-has-a-gpu")


def _on_nixos(lead: Lead, evidence: Evidence) -> Lead | None:
    """Only a guess gives way: with both versions in the log, error 35 has a surer cause."""
    if lead.id != "driver.too-old" or lead.confidence != "possible":
        return None
    summary = "The CUDA runtime found no usable driver, which NixOS keeps outside the usual folders."
    return shown_by(instead(lead, "loader.missing-library", summary, "library.driver"), evidence, "nixos")


def _made_for_linux(lead: Lead, evidence: Evidence) -> Lead | None:
    if lead.sources[0].line != evidence.shown("bitsandbytes")[0].line:
        return None
    summary = "This bitsandbytes looks for Linux's libraries on Windows, so it takes its code for the CPU."
    return replace(instead(lead, "engine.cpu-fallback", summary, "cpu.bitsandbytes"), depth=Depth.CAUSE, rivals=())


def _rocm_in_wsl(lead: Lead, evidence: Evidence) -> Lead | None:
    if not (evidence.machine.host.wsl and (lead.id in _NO_ROCM or _finds_none(lead, evidence))):
        return None
    summary = "ROCm finds no GPU in WSL2, which has no /dev/kfd: the runtime for Linux is in use, and not WSL2's."
    found = replace(instead(lead, "wsl.no-gpu", summary, "wsl.rocm"), rivals=("rocm.unsupported-gfx",))
    return shown_by(found, evidence, "wsl")


def _in_sycl(lead: Lead, evidence: Evidence) -> Lead | None:
    """The cause stays open, but SYCL has cures of its own."""
    if lead.id != "engine.bug" or lead.advice not in ("bug.crash", "bug.backend") or not evidence.shown("sycl"):
        return None
    return replace(lead, advice="driver.sycl-crash")


def _in_rocm(lead: Lead, evidence: Evidence) -> bool:
    """An unexplained failure, and not Vulkan's."""
    loaded = evidence.run.backends_loaded
    if loaded and "hip" not in loaded.value:
        return False
    return lead.id in _UNEXPLAINED and not re.search(r"vk::|vulkan|DeviceLost", lead.sources[0].text, re.I)


def _unheeded_override(lead: Lead, evidence: Evidence) -> Lead | None:
    """A server of ollama's that has the override does not check the chip, and so never refuses it."""
    refused = any("amdgpu is not supported" in source.text for source in lead.sources)
    assigned = any(re.search(rf"{_OVERRIDE}=\W?\d+\.\d+\.\d", source.text) for source in evidence.shown(_OVERRIDE))
    if not (refused and assigned) or evidence.system == "windows":
        return None
    summary = f"ROCm has no code for this GPU, and the {_OVERRIDE} that is set did not reach this server."
    return shown_by(replace(lead, summary=summary, advice="rocm.unheeded", blame="settings"), evidence, _OVERRIDE)


def _malformed_override(lead: Lead, evidence: Evidence) -> Lead | None:
    value = evidence.machine.env.get(_OVERRIDE, "")
    unseen = lead.id == "device.hidden" or _finds_none(lead, evidence)
    if not (unseen and re.fullmatch(r"gfx\w+|[0-9]+(?:\.[0-9]+)?", value)):
        return None
    summary = f"{_OVERRIDE}={value[:40]} is not three numbers, such as 10.3.0, so ROCm does not start."
    found = Lead("rocm.unsupported-gfx", min(lead.depth, Depth.ERROR), "likely", summary, lead.sources)
    return shown_by(replace(found, blame="settings"), evidence, _OVERRIDE)


def _wrong_override(lead: Lead, evidence: Evidence) -> Lead | None:
    value = evidence.machine.env.get(_OVERRIDE, "")
    numbers = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", value)
    if not numbers or not (_in_rocm(lead, evidence) or _finds_none(lead, evidence)):
        return None
    major, minor, step = map(int, numbers.groups())
    claimed = lookup.gfx_name(major * 10000 + minor * 100 + step)
    kin = {claimed, *(chip for family in GFX_GENERICS.values() if claimed in family for chip in family)}
    radeons = evidence.radeons
    cards = [gpu for gpu in radeons if not lookup.about(gpu.value.arch).integrated] or radeons
    if stranger := next((gpu for gpu in cards if gpu.value.arch not in kin), None):
        summary = f"{_OVERRIDE}={value} makes ROCm run {claimed} code on a {stranger.value.arch} GPU, which cannot."
        found = replace(instead(lead, "rocm.unsupported-gfx", summary), confidence="likely", blame="settings")
        return shown_by(replace(found, depth=min(lead.depth, Depth.SYMPTOM)), evidence, _OVERRIDE, stranger)
    if evidence.system == "windows":
        summary = f"{_OVERRIDE} is set, as for a card that ROCm has no code for, and on Windows it cannot mend that."
        return shown_by(instead(lead, "rocm.unsupported-gfx", summary), evidence, _OVERRIDE)
    return None


def _integrated_too(lead: Lead, evidence: Evidence) -> Lead | None:
    listed = [gpu for gpu in evidence.radeons if re.search(r"Device \d+: ", gpu.source.text)]
    integrated = [gpu for gpu in listed if lookup.about(gpu.value.arch).integrated]
    if not (0 < len(integrated) < len(listed) and _in_rocm(lead, evidence)):
        return None
    summary = f"ROCm uses the CPU's own graphics ({integrated[0].value.arch}) beside the card, which often crashes it."
    found = instead(lead, "rocm.unsupported-gfx", summary, "rocm.integrated")
    return replace(found, sources=(*found.sources, *cite(*listed)))


def _crashes_on(chips: re.Pattern[str], lead: Lead, evidence: Evidence) -> list[Fact[Device]]:
    """The Radeons, if all are such chips and ROCm crashes on them without a word."""
    radeons = evidence.radeons
    crashed = lead.depth == Depth.CRASH or (lead.id == "driver.crash" and evidence.crash)
    if not (crashed and evidence.shown("rocm") and _in_rocm(lead, evidence)):
        return []
    if evidence.finished or lead.id == "engine.wrong-result":
        return []
    return radeons if all(chips.fullmatch(gpu.value.arch) for gpu in radeons) else []


def _on_ryzen(lead: Lead, evidence: Evidence) -> Lead | None:
    radeons = _crashes_on(RYZEN_AI, lead, evidence)
    if not radeons or evidence.system == "windows" or lead.confidence != "possible":
        return None
    summary = "ROCm crashes on a Ryzen AI's graphics, most often because its release and the kernel do not go together."
    return shown_by(instead(lead, "driver.crash", summary, "driver.rocm-hang"), evidence, "rocm", radeons[0])


def _unserved(lead: Lead, evidence: Evidence) -> Lead | None:
    radeons = _crashes_on(UNSERVED, lead, evidence)
    if not radeons or _OVERRIDE in evidence.machine.env:
        return None
    summary = f"It crashes on a {radeons[0].value.arch} GPU, for which most ROCm builds have no code."
    return shown_by(instead(lead, "rocm.unsupported-gfx", summary), evidence, "rocm", radeons[0])
