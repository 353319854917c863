"""Whose fault a crash is: the engine's, the driver's, or that of another driver's JIT library."""

from typing import Literal

from msgspec.structs import replace

from doctor.diagnosis.rules import facts, fallback, loader, placement, stale
from doctor.diagnosis.rules.leads import Lead, Weigher
from doctor.diagnosis.rules.printed import circumstances, parts
from doctor.evidence.known import Evidence
from doctor.evidence.log.patterns import says
from doctor.evidence.signs import Depth, Sighting
from doctor.evidence.snapshot import Library
from engine.driver.records import Fault
from feed.base.findings import FindingId

_BAD_ADDRESS = r"seg(?:v|fault|mentation)|access violation|0xc0000005|abort"
_OWN_FAILURE = ("engine.bug", "failure")


def stray_jit(evidence: Evidence) -> Library | None:
    """A JIT library whose name shows it to be another driver's."""
    machine = evidence.machine
    return facts.risky_jit(machine) if machine.host.wsl or facts.driver_version(machine) else None


def in_foreign_jit(lead: Lead, evidence: Evidence, outcome: Literal["crash", "error"]) -> Lead | None:
    """What `check` would say, had its own probe ended so in the JIT compiler."""
    jit = facts.foreign_jit(evidence.machine)
    finding = loader.foreign_jit(evidence.machine, Fault(stage="jit", kind=outcome))
    if jit is None or finding is None:
        return None
    summary = finding.summary.replace("compiling and running the PTX kernel", "compiling PTX")
    sources = (*lead.sources, *evidence.shown(jit.path, "driver", "wsl"))
    return Lead(finding.id, Depth.CAUSE, "likely", f"{summary} The engine is not at fault.", sources)


def _in_the_jit(lead: Lead, evidence: Evidence) -> Lead:
    """A frame shows the crash to be there."""
    wsl, named = evidence.machine.host.wsl, stray_jit(evidence)
    if (named or wsl) and (foreign := in_foreign_jit(lead, evidence, "crash")):
        return replace(foreign, confidence="certain") if named else foreign
    summary = "The crash is inside the driver's JIT compiler, most often because it belongs to another driver."
    sources = (*lead.sources, *evidence.shown("wsl"))
    return Lead(
        "wsl.linux-driver" if wsl else "jit.mismatch", Depth.ERROR, "likely", summary, sources, ("driver.crash",)
    )


def jit_entry(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """No idle thread waits there, so however a backtrace was retyped, this frame is of the one that faulted."""
    return _in_the_jit(lead, evidence)


def crash(lead: Lead, sighting: Sighting | None, evidence: Evidence) -> Lead:
    where = evidence.crash
    if where:
        lead = replace(lead, sources=(*lead.sources, where.frame))
    if where and where.owner == "jit":
        return _in_the_jit(lead, evidence)
    suspect = where.owner == "driver" if where else lead.id == "engine.bug"
    if suspect and stray_jit(evidence) and (foreign := in_foreign_jit(lead, evidence, "crash")):
        return foreign
    if where and where.owner == "driver":
        return _in_the_driver(lead, evidence)
    if lead.id != "engine.bug":
        return lead
    if short := circumstances.short_of_memory(lead, evidence):
        return short
    if where:
        summary = "The faulting thread was in the program's own code, not in the GPU driver."
        return replace(lead, confidence="likely", summary=summary)
    if pages := circumstances.large_pages(lead, evidence):
        return pages
    named = any(says(_BAD_ADDRESS, source.text) for source in lead.sources)
    if not named and (old := circumstances.old_cpu(lead, evidence)):
        return old
    if smi := evidence.shown("foreign-smi"):
        summary = "The program crashed in WSL2, where nvidia-smi is of another branch than the Windows driver."
        return Lead("wsl.linux-driver", Depth.CRASH, "possible", summary, (*lead.sources, *smi), ("engine.bug",))
    rivals: list[FindingId] = ["model.corrupt"]
    if evidence.run.app not in ("pytorch", None):
        rivals = ["memory.vram", "model.unsupported"]
    if evidence.machine.host.wsl:
        rivals.insert(0, "wsl.linux-driver")
    elif evidence.gpus and evidence.vendor != "apple":
        rivals.insert(0, "driver.crash")
    what = "LM Studio's runtime" if evidence.run.app == "lm-studio" else "The program"
    summary = f"{what} crashed, most often of a bug in this version or its GPU back end. No backtrace shows where."
    return replace(lead, summary=summary, rivals=tuple(rivals))


def ended(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    """The process that runs the model is gone, and the line does not say of what."""
    if evidence.crash:
        return crash(lead, sighting, evidence)
    if server := stale.stale_server(evidence):
        summary = f"{server.summary} Its runner died, most likely because the model is newer than it."
        sources = (*lead.sources, *server.sources)
        return Lead(server.id, lead.depth, "possible", summary, sources, ("engine.bug", "memory.vram"))
    return (
        circumstances.short_of_memory(lead, evidence, unnamed_model=circumstances.USUAL_MODEL)
        or circumstances.small_board(lead, evidence)
        or circumstances.old_cpu(lead, evidence)
        or lead
    )


def _unless_it_failed(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A launcher also waits in vain for an engine whose start has failed."""
    signs = (each.sign for each in evidence.signs if each.voice != "guessed")
    failed = (sign.topic in ("load-failed", "ended") or (sign.id, sign.depth) == _OWN_FAILURE for sign in signs)
    return None if any(failed) else lead


def _unexplained_end(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """A launcher says this after any failure, so it counts only where no other is shown."""
    others = (each.sign for each in evidence.signs if each is not sighting and each.voice != "guessed")
    if any(sign.depth == "failure" and sign.advice and sign.topic not in ("wording", "stage") for sign in others):
        return None
    return ended(lead, sighting, evidence)


def _back_end_died(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """LocalAI also fails to reach a back end while that starts, so a refused connection counts only at the end."""
    if not sighting.near_end and all("connection error" in source.text for source in sighting.sources):
        return None
    return ended(lead, sighting, evidence)


def _endless(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """One request failed after minutes. Where others are slow too, or the model is on the CPU, that is the reason."""
    seen = (each for each in evidence.signs if each.sign.depth == "slow" and each.sign.topic != "gpu-setting")
    slow = {source.line for each in seen for source in each.sources}
    others = slow - {source.line for source in sighting.sources}
    if others or placement.cpu_share(evidence.run) or fallback.on_cpu(evidence):
        return None
    return replace(lead, severity="warning")


def _in_a_load(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """For a panic in the runner's server, which also serves prompts."""
    lines = (source.text for each in evidence.signs for source in each.sources)
    return lead if any("do load request" in line for line in lines) else None


def _of_a_client(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Python's libraries say the same of a download, which these apps' clients do not make."""
    return lead if evidence.run.app in ("ollama", "lm-studio", "koboldcpp") else None


def _overrun(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """These are NumPy's words. vLLM refuses a prompt that is too long, so there they tell of a bug."""
    if evidence.run.app == "vllm":
        summary = "A long request overran a table of vLLM's own."
        return replace(lead, id="engine.bug", summary=summary, rivals=(), advice="bug.crash")
    return lead if evidence.run.app in ("llama-cpp-python", "llama.cpp", None) else None


def _too_early(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """It counts where the client gave up, and the log does not go on to the end of the load."""
    return lead if sighting.near_end and not evidence.finished else None


def _before_it_served(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    return None if evidence.finished or evidence.last_alive else lead


def _in_the_driver(lead: Lead, evidence: Evidence) -> Lead:
    if library := loader.linux_library_in_wsl(evidence.machine):
        summary = f"The crash is inside the driver, and {library.path} belongs to a Linux driver, not to WSL2's."
        sources = (*lead.sources, *evidence.shown(library.path))
        return Lead("wsl.linux-driver", Depth.ERROR, "likely", summary, sources, ("driver.crash",))
    summary = "The faulting thread was inside the GPU driver."
    return Lead("driver.crash", Depth.SYMPTOM, "likely", summary, lead.sources, ("engine.bug",))


def backtrace(evidence: Evidence, *, failed: bool) -> Lead | None:
    """A backtrace with no signal beside it, which may be of a hang."""
    where, lead = evidence.crash, Lead("engine.bug", Depth.CRASH, "possible", "", advice="bug.crash")
    if where and where.owner == "jit":
        return crash(lead, None, evidence)
    if where and len(where.stack) > 1 and not failed:
        found = replace(crash(lead, None, evidence), confidence="possible")
        return (parts.in_lines(found, where.stack, evidence) if found.id == "engine.bug" else None) or found
    return None


def _called_garbage(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """People say so of other things than a model's answer."""
    return _garbage(lead, sighting, evidence) if evidence.run.app or evidence.gpus else None


def _garbage(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    if "GGML_CUDA_P2P" in evidence.machine.env:
        summary = "The output is garbage with peer-to-peer copies forced on, which some boards corrupt silently."
        return Lead("gpu.p2p", Depth.ERROR, "likely", summary, (*lead.sources, *evidence.shown("GGML_CUDA_P2P")))
    if split := circumstances.split_layers(evidence):
        summary = "The output is garbage with each layer split over several GPUs, a mode that often has bugs."
        return replace(lead, summary=summary, sources=(*lead.sources, split), advice="bug.split")
    if (evidence.gpu_count or 0) > 1:
        summary = "The output is garbage on several GPUs: copies between them are corrupted, or the engine has a bug."
        rivals: tuple[FindingId, ...] = ("engine.bug", "model.corrupt")
        return Lead("gpu.p2p", Depth.SYMPTOM, "possible", summary, lead.sources, rivals, "garbage.gpus")
    return lead


def _kept_waiting(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead:
    lead = replace(lead, severity="warning")
    if not (rocm := evidence.shown("rocm")):
        return lead
    summary = f"{lead.summary} Under ROCm, a hang is often the fault of the kernel or the GPU's firmware."
    return replace(lead, id="driver.hang", summary=summary, sources=(*lead.sources, *rocm), advice="driver.rocm-wait")


def _any_error(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    if sighting.outlived and all(_merely_failed(source.text) for source in sighting.sources):
        return None
    if not sighting.only_warned:
        return lead
    return None if sighting.went_on else replace(lead, severity="warning")


def _merely_failed(line: str) -> bool:
    return "failed" in line.lower() and not says(r"error|exception|fatal|critical|\d\]?\x20(?-i:E)\x20", line)


TOPICS: dict[str, Weigher] = {
    "crash": crash,
    "ended": ended,
    "back-end-died": _back_end_died,
    "unless-it-failed": _unless_it_failed,
    "unexplained-end": _unexplained_end,
    "endless": _endless,
    "in-a-load": _in_a_load,
    "of-a-client": _of_a_client,
    "overrun": _overrun,
    "too-early": _too_early,
    "before-it-served": _before_it_served,
    "jit-entry": jit_entry,
    "garbage": _garbage,
    "called-garbage": _called_garbage,
    "kept-waiting": _kept_waiting,
    "any-error": _any_error,
}
