"""The likeliest reason why an engine finds no GPU, where its log does not give one."""

from msgspec.structs import replace

from doctor.diagnosis.rules import facts, likeliest, ollama
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth
from feed.hardware import lookup

_WITH_THEIR_OWN_RUNTIME = ("ollama", "koboldcpp", "lm-studio")
_ANY_MINOR_SINCE = (11, 0)  # from here on, a driver runs what any toolkit of its major version has built


def with_reason(lead: Lead, evidence: Evidence) -> Lead:
    run, have = evidence.run, facts.cuda_version(evidence.machine)

    def because(why: str) -> Lead:
        return replace(lead, summary=f"{lead.summary} {why}".strip())

    if newer := newer_toolkit(evidence):
        return replace(because(newer.summary), id=newer.id, sources=(*lead.sources, *newer.sources))
    if run.app == "pytorch" and not (run.cuda or run.backends_built or "+" in (run.torch.value if run.torch else "")):
        return because("Most often, PyTorch's build for the CPU was installed.")
    if evidence.probed:
        return lead
    if (smi := evidence.shown("smi")) and _only_the_installer(run):
        summary = "ollama's install script finds no GPU, though nvidia-smi lists one. The server looks for itself."
        return Lead(
            "engine.bug",
            lead.depth,
            "likely",
            summary,
            (*lead.sources, *smi),
            advice="cpu.installer",
            severity="warning",
        )
    if (listed := evidence.shown("device-listed", "device-found")) and run.gpus_seen_by == "flags":
        summary = "llama.cpp lists a GPU, and yet says that it has none to use: most often a bug in this build."
        return Lead("engine.bug", lead.depth, "likely", summary, (*lead.sources, *listed), advice="cpu.listed")
    if forced := evidence.machine.env.get(ollama.LIBRARY):
        lead = because(f"{ollama.LIBRARY}={forced[:40]} keeps it from every back end whose folder has another name.")
        return replace(
            lead, sources=(*lead.sources, *evidence.shown(ollama.LIBRARY)), advice="cpu.narrowed", blame="settings"
        )
    if have and run.cuda and run.cuda.value[0] > have[0] and run.app != "ollama":
        built = lookup.dotted(run.cuda.value)
        lead = because(f"It was built for CUDA {built}, and the driver supports only {lookup.dotted(have)}.")
        return replace(lead, id="driver.too-old", sources=(*lead.sources, *cite(run.cuda), *evidence.shown("cuda")))
    if (silent := evidence.shown("no-smi")) and run.cuda and evidence.vendor in (None, "nvidia"):
        lead = because("nvidia-smi finds none either, so the driver is missing or stopped, or the GPU out of reach.")
        return replace(lead, sources=(*lead.sources, *silent), advice="cpu.no-driver")
    if have and have < (12, 0) and not run.cuda:
        lead = because(f"The driver supports only CUDA {lookup.dotted(have)}, which is too old for current builds.")
        return replace(lead, sources=(*lead.sources, *evidence.shown("cuda")), advice="cpu.old-driver")
    return with_usual_reason(lead, evidence)


def with_usual_reason(lead: Lead, evidence: Evidence) -> Lead:
    return likeliest.added(lead, likeliest.no_gpu(evidence))


def newer_toolkit(evidence: Evidence) -> Lead | None:
    """The log shows a toolkit that its driver cannot serve, and no GPU in use."""
    run, have, toolkit = evidence.run, facts.cuda_version(evidence.machine), evidence.toolkit
    if evidence.probed or not (have and toolkit) or run.app in _WITH_THEIR_OWN_RUNTIME:
        return None
    works = run.has_backend or (run.gpu_bytes and run.gpu_bytes.value) or evidence.shown("in-use")
    # The runtime that the program names counts, and not what else is installed.
    if works or run.backends_built or (run.cuda and run.cuda.value[0] <= have[0] >= _ANY_MINOR_SINCE[0]):
        return None
    if toolkit.value <= have or (have >= _ANY_MINOR_SINCE and toolkit.value[0] == have[0]):
        return None
    summary = (
        f"The toolkit is CUDA {lookup.dotted(toolkit.value)}, and the driver supports only {lookup.dotted(have)}, "
        "so what is built with it cannot use the GPU."
    )
    return Lead("driver.too-old", Depth.SLOW, "likely", summary, (toolkit.source, *evidence.shown("cuda")))


def _only_the_installer(run: Run) -> bool:
    """Nothing but ollama's install script says that there is no GPU."""
    placed = run.layers or run.cpu_share or run.gpu_bytes or run.backends_loaded
    return run.gpus_seen_by == "installer" and not placed
