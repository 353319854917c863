"""Weighs a build's GPU code against the GPUs that are known, with the rules that `select` uses."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import facts, fallback
from doctor.diagnosis.rules.leads import Lead, Weigher, cite
from doctor.diagnosis.rules.printed.circumstances import seen
from doctor.diagnosis.rules.printed.crashes import in_foreign_jit, stray_jit
from doctor.diagnosis.rules.printed.no_gpu import with_driver_for
from doctor.evidence.known import Evidence, Fact
from doctor.evidence.signs import Depth, Sighting
from feed.backends.fit import Fit
from feed.backends.registry import fit, ideal
from feed.catalog.packages import Needs
from feed.hardware import lookup
from feed.hardware.device import Device


def _chips(evidence: Evidence) -> list[Fact[Device]]:
    return [gpu for gpu in evidence.gpus if gpu.value.vendor == "nvidia" and gpu.value.arch]


def _fits(evidence: Evidence) -> list[tuple[Fact[Device], Fit]]:
    """Code against hardware alone, whatever the driver."""
    if not evidence.run.archs:
        return []
    needs = Needs(platform="linux-x86_64", backend="cuda", archs=evidence.run.archs.value)
    return [(gpu, fit(needs, ideal(gpu.value, needs.platform))) for gpu in _chips(evidence)]


def _uncovered(evidence: Evidence) -> Lead | None:
    for gpu, verdict in _fits(evidence):
        if verdict.verdict == "none":
            summary = f"The build has {verdict.reason}."
            return Lead("arch.no-kernel-image", Depth.ERROR, "likely", summary, cite(evidence.run.archs, gpu))
    return None


def _other_generation(evidence: Evidence) -> Lead | None:
    """PyTorch's version names its CUDA, and no toolkit has code for a GPU of a later generation or a dropped one."""
    torch, chips = evidence.run.torch, _chips(evidence)
    built = re.search(r"\+cu(\d\d)(\d)$", torch.value) if torch else None
    if not built or len(chips) != 1:
        return None
    cuda, arch = (int(built[1]), int(built[2])), chips[0].value.arch
    # Code for the first chip of a generation runs on the later ones.
    toolkits = lookup.toolkits_for(arch[:-1] + "0") or lookup.toolkits_for(arch)
    last = lookup.about(arch).last_toolkit
    if not toolkits or (toolkits[0] <= cuda and not (last and last < cuda)):
        return None
    summary = f"This PyTorch is built with CUDA {lookup.dotted(cuda)}, which has no code for this GPU ({arch})."
    return Lead("arch.no-kernel-image", Depth.CRASH, "likely", summary, cite(torch, chips[0]))


def unfit(evidence: Evidence, *, failed: bool) -> Lead | None:
    """The lists in a log show it, though no line says so."""
    if evidence.probed or (evidence.finished and not failed):
        return None
    if missing := _uncovered(evidence):
        return replace(missing, depth=Depth.SYMPTOM)
    return _other_generation(evidence) if failed and not evidence.run.archs else None


def no_image(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    text, chips = lead.sources[0].text, _chips(evidence)
    if evidence.vendor == "amd" or re.search(r"\bHIP\b|hipError|ROCm", text):
        summary = "The ROCm build has no code for this GPU."
        return Lead("rocm.unsupported-gfx", lead.depth, "likely", summary, lead.sources)
    if evidence.machine.env.get("CUDA_FORCE_PTX_JIT") == "1":
        summary = "CUDA_FORCE_PTX_JIT=1 makes the driver ignore the build's machine code."
        sources = (*lead.sources, *evidence.shown("CUDA_FORCE_PTX_JIT"))
        return Lead("jit.disabled", lead.depth, "likely", summary, sources, (lead.id,))
    if missing := _uncovered(evidence):
        confidence = "certain" if lead.confidence == "certain" else missing.confidence
        return replace(missing, depth=lead.depth, confidence=confidence, sources=(*lead.sources, *missing.sources))
    lead = replace(lead, sources=(*lead.sources, *cite(*chips[:2], evidence.run.archs)))
    if re.search(r"arch\W+<=", text):
        asked = "sm_" + sighting.value[:-1]
        if chips and all(gpu.value.arch != asked for gpu in chips):
            summary = f"ggml asked for code for {asked}, which is none of this machine's GPUs."
            return Lead("engine.bug", lead.depth, "likely", summary, lead.sources, ("arch.no-kernel-image",))
        return replace(lead, confidence="likely")
    if lead.id == "driver.too-old":
        # Builds from CUDA 12.8 on may compress their code in a way that only drivers from 12.4 on read.
        old = (facts.cuda_version(evidence.machine) or (12, 4)) < (12, 4)
        sources = (*lead.sources, *evidence.shown("cuda"))
        return replace(lead, confidence="likely" if old else "possible", sources=sources)
    if _fits(evidence) and lead.confidence == "certain" and "PyTorch install" not in text:
        summary = "A library in this program has no code for the GPU, though the list in the log appears to cover it."
        return replace(lead, confidence="likely", summary=summary)
    if len(chips) == 1:
        return replace(lead, summary=lead.summary.replace("this GPU", f"this GPU ({chips[0].value.arch})"))
    return lead


def _one_library(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """ollama tries each of its CUDA libraries, and logs every one that leaves the card out."""
    lead, listed = no_image(lead, sighting, evidence), evidence.run.gpu_listed
    failed = any(each is not sighting and each.sign.depth not in ("slow", "noise") for each in evidence.signs)
    if (failed and not listed) or fallback.on_cpu(evidence) or (listed and listed.value.lower() != "cuda"):
        return lead
    summary = (
        "One of ollama's CUDA libraries has no code for this GPU. "
        "That is a fault only if no later `inference compute` line lists it under CUDA."
    )
    return replace(lead, confidence="possible", summary=summary, severity="warning")


def _flashinfer(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """It leaves out a GPU that its toolkit cannot compile for, and then takes the empty list for an old card."""
    chips = _chips(evidence)
    new = [gpu for gpu in chips if gpu.value.arch.startswith("sm_12")]
    if (chips and not new) or evidence.shown("flashinfer-target"):
        return lead
    summary = (
        "FlashInfer compiles its kernels as it starts, and refuses the GPU. Most often the card is a Blackwell, "
        "and the CUDA toolkit that it finds is older than 12.9."
    )
    sources = (*lead.sources, *cite(*new[:1], evidence.toolkit))
    found = Lead("arch.toolkit-unsupported", lead.depth, "likely", summary, sources, advice="toolkit.for-kernels")
    return found if new else replace(found, confidence="possible", rivals=(lead.id,))


def ptx(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    if stray_jit(evidence) and (foreign := in_foreign_jit(lead, evidence, "error")):
        return replace(foreign, depth=lead.depth, rivals=(lead.id,))
    have, built = facts.cuda_version(evidence.machine), evidence.run.cuda or evidence.toolkit
    if not have:
        return lead
    summary = f"{lead.summary} This driver reads PTX up to CUDA {lookup.dotted(have)}."
    lead = replace(lead, summary=summary, sources=(*lead.sources, *evidence.shown("cuda")))
    if built and built.value > have:
        return with_driver_for(built.value, replace(lead, sources=(*lead.sources, built.source)), evidence)
    return lead


def target(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """nvcc uses the same words for an architecture that is too new for it and for one that it has dropped."""
    arch, toolkit = lookup.chip_of(sighting.value.lower()), evidence.toolkit
    toolkits = lookup.toolkits_for(arch)
    if not toolkits:
        return replace(lead, advice="toolkit.none", values={"arch": arch})
    lead = replace(lead, sources=(*lead.sources, *cite(toolkit)))
    if lookup.about(arch).last_toolkit and not (toolkit and toolkit.value < toolkits[0]):
        return replace(lead, advice="toolkit.too-new", values={"arch": arch, "cuda": lookup.dotted(toolkits[-1])})
    return replace(lead, advice="toolkit.too-old", values={"cuda": lookup.dotted(toolkits[0])})


def refusal(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """An installer or launcher turned the GPU down, going by a list of architectures."""
    verdicts = _fits(evidence)
    if not verdicts:
        return None
    if missing := _uncovered(evidence):
        return replace(missing, sources=(*lead.sources, *missing.sources))
    gpu, verdict = verdicts[0]
    summary = f"The GPU was refused, but the build fits: {verdict.reason}. The check that refused it is too strict."
    return replace(
        lead, summary=summary, sources=(*lead.sources, *cite(gpu, evidence.run.archs)), advice="arch.refused"
    )


def _library(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    if evidence.system != "macos":
        return lead
    return replace(lead, summary=f"The library {sighting.value} is not where the program looks for it.", advice=None)


def _null_at_start(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A null pointer also follows any model that did not load, so it tells only where loading never began."""
    run = evidence.run
    began = run.architecture or run.layers or any(each.sign.id.startswith("model.") for each in evidence.signs)
    return None if began or run.app == "koboldcpp" else lead


def _unknown_flag(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """ollama's own commands have other words for this, so there it is the runner, whose flags the server writes."""
    if evidence.run.app != "ollama":
        return lead
    summary = (
        f"ollama's runner does not know the flag {sighting.value} from its server: the two are of different versions."
    )
    return replace(lead, id="engine.bug", summary=summary, advice="launch.other-runner", blame="package")


def _on_musl(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    musl = seen(evidence, "musl")
    return replace(lead, sources=(*lead.sources, musl.sources[0])) if musl else None


def _hopper_kernel(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    chips = _chips(evidence)
    if not chips or any(gpu.value.arch != "sm_90" for gpu in chips):
        return lead
    summary = "An attention kernel that was made for this GPU failed, most often of a bug in this version."
    return Lead("engine.bug", lead.depth, "possible", summary, (*lead.sources, *cite(chips[0])), advice="bug.kernel")


TOPICS: dict[str, Weigher] = {
    "hopper-kernel": _hopper_kernel,
    "no-image": no_image,
    "one-library": _one_library,
    "flashinfer": _flashinfer,
    "ptx": ptx,
    "target": target,
    "refusal": refusal,
    "library": _library,
    "unknown-flag": _unknown_flag,
    "on-musl": _on_musl,
    "null-at-start": _null_at_start,
}
