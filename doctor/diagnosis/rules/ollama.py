"""Why ollama passes over a GPU that works: a variable, or a driver that is too old for its libraries."""

import re

from msgspec.structs import replace

from doctor.diagnosis.rules import facts
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Run

LIBRARY = "OLLAMA_LLM_LIBRARY"
_FOR_AMD = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_STRICT_SINCE = 30  # the minor version from which it drops a card whose driver is below these
_LEAST_CUDA = (12, 4)  # driver 550
_LEAST_CUDA_BEFORE_VOLTA = (12, 8)  # driver 570


def passed_over(lead: Lead, evidence: Evidence) -> Lead | None:
    """`lead`, which says that the model is on the CPU, with its reason."""
    run, env = evidence.run, evidence.machine.env
    if (forced := env.get(LIBRARY, "")).startswith("cpu"):
        summary = f"{LIBRARY}={forced} makes ollama use the CPU."
        lead = replace(lead, summary=summary, sources=evidence.shown(LIBRARY), blame="settings")
        return replace(lead, advice="cpu.forced", values={"name": LIBRARY}, env={LIBRARY: None})
    reserve = [line for line in evidence.shown("all-reserved") if line.line >= evidence.first_line]
    if reserve and not run.sees_no_gpu:
        summary = "OLLAMA_GPU_OVERHEAD keeps back more memory than any GPU has, so the model runs on the CPU."
        return replace(lead.citing(*reserve), summary=summary, advice="placed.all-reserved", blame="settings")
    if run.app != "ollama" or evidence.vendor != "nvidia" or run.has_backend:
        return None
    lead = replace(lead, confidence="likely")
    if _driver_too_old(evidence):
        summary = "The model runs on the CPU: this ollama needs driver 550, or 570 for a GTX 10 card or older."
        sources = (*cite(run.version), *evidence.shown("driver", "cuda"))
        return replace(lead, id="driver.too-old", summary=summary, sources=sources)
    name = next((name for name in _FOR_AMD if name in env), None)
    if name is None or run.gpus_seen:
        return None
    summary = f"The model runs on the CPU. {name} is set, as Slurm does, and some versions then leave CUDA out."
    lead = replace(lead, summary=summary, sources=evidence.shown(name), blame="settings")
    return replace(lead, advice="cpu.amds-variable", values={"name": name})


def is_strict(run: Run) -> bool:
    """Whether this version is known to drop integrated graphics, and a card whose driver is old."""
    minor = re.match(r"0\.(\d{1,4})\.", run.version.value) if run.version else None
    return bool(minor and int(minor[1]) >= _STRICT_SINCE)


def has_an_old_card(evidence: Evidence) -> bool:
    """A Maxwell or a Pascal."""
    return any(re.fullmatch(r"sm_[56]\d", gpu.value.arch) for gpu in evidence.gpus)


def _driver_too_old(evidence: Evidence) -> bool:
    have = facts.cuda_version(evidence.machine)
    if not (have and is_strict(evidence.run)) or evidence.machine.host.jetson:
        return False
    return have < (_LEAST_CUDA_BEFORE_VOLTA if has_an_old_card(evidence) else _LEAST_CUDA)
