"""Makes the table's advice exact for an app that was seen: the very flag, the very number, and the commands."""

import re
import shlex

from msgspec.structs import replace

from doctor.diagnosis.advice.table import word
from doctor.diagnosis.advice.wheels import torch_build
from doctor.diagnosis.apps.placing import moving_flag
from doctor.diagnosis.rules.advice import environment_commands, powershell_word
from doctor.diagnosis.rules.leads import Lead
from doctor.evidence.app import App, Load
from doctor.evidence.known import Evidence
from doctor.evidence.snapshot import Change
from feed.base.findings import Fix

_TAKE_FLAGS = ("llama.cpp", "koboldcpp")


def made_exact(lead: Lead, app: App, load: Load | None, evidence: Evidence) -> Lead:
    """The lead with its finished fix. What a probe saw needs no second opinion, so no rival is kept."""
    lead = _narrowed(lead, app, load or Load(), evidence)
    text = word(f"{{{lead.advice or lead.id}}}", evidence, _started_by_hand(app, evidence) | lead.values)
    commands = (*_setting(lead.env, app, evidence), *_commands(lead, app, evidence))
    return replace(lead, fix=Fix(text, commands, lead.env), confidence="certain", rivals=())


def _started_by_hand(app: App, evidence: Evidence) -> dict[str, str]:
    """The table takes ollama on Linux for a service, as it mostly is."""
    if app.engine != "ollama" or evidence.system != "linux" or not app.pid or app.service or app.container:
        return {}
    return {name: word(f"{{by-hand.{name}}}", evidence, {}) for name in ("where-set", "restart-ollama")}


def _narrowed(lead: Lead, app: App, load: Load, evidence: Evidence) -> Lead:
    run, spelled = evidence.run, load.spelled
    tokens = (run.context_that_fits or 0) // ((load.asked.slots or 1) if app.engine == "ollama" else 1)
    values = {**lead.values, "tokens": str(tokens)}
    if lead.advice == "partial.context" and tokens:
        change: Change = {"OLLAMA_CONTEXT_LENGTH": str(tokens)} if app.engine == "ollama" else {}
        return replace(lead, advice="running.context", values=values, env=change)
    if lead.advice == "partial.held":
        values["holders"] = " and ".join(holder.value for holder in run.holders) or "what else holds the GPU"
        return replace(lead, advice="running.held-or-context" if tokens else "running.held", values=values)
    if lead.advice == "partial.room" and "margin" in spelled:
        return without(lead, spelled["margin"])
    if lead.advice == "partial.room" and "OLLAMA_GPU_OVERHEAD" in app.env:
        return without(lead, "OLLAMA_GPU_OVERHEAD=")
    if lead.advice == "partial.asked" and app.engine in _TAKE_FLAGS:
        moved = moving_flag(load)
        if moved and not run.layers:
            return without(lead, moved)
        return replace(lead, advice="running.all-layers", values={"flag": spelled.get("gpu_layers") or moved or ""})
    if lead.advice == "cpu.on-purpose" and app.engine in _TAKE_FLAGS and "gpu_layers" in spelled:
        return replace(lead, advice="running.on-purpose", values={"flag": spelled["gpu_layers"]})
    if lead.advice == "cpu.build" and app.engine == "llama.cpp":
        return replace(lead, advice="running.gpu-build")
    if lead.advice == "slow.threads":
        return replace(lead, advice="running.threads", values={"cpus": str(load.cpus)})
    if lead.id == "engine.slow-build" and "old_cpu" in spelled:
        return without(lead, spelled["old_cpu"])
    return lead


def without(lead: Lead, spelling: str) -> Lead:
    """The advice to drop a flag, or a variable that stands for one."""
    if spelling.startswith("-"):
        return replace(lead, advice="running.without", values={"flag": spelling})
    name = spelling.partition("=")[0]
    return replace(lead, advice="cpu.forced", values={"name": name}, env={name: None})


def _setting(change: Change, app: App, evidence: Evidence) -> list[str]:
    """ollama's desktop apps take their variables from the account, and not from a shell."""
    if not change or app.container:
        return []
    if app.engine == "ollama" and evidence.system == "macos":
        return [
            shlex.join(["launchctl", "unsetenv", name] if value is None else ["launchctl", "setenv", name, value])
            for name, value in change.items()
        ]
    if app.engine == "ollama" and evidence.system == "windows":
        values = {name: "$null" if value is None else powershell_word(value) for name, value in change.items()}
        return [f"[Environment]::SetEnvironmentVariable('{name}', {value}, 'User')" for name, value in values.items()]
    return environment_commands(evidence.machine, change)


def _commands(lead: Lead, app: App, evidence: Evidence) -> list[str]:
    if lead.id == "engine.stale-server" and app.service:
        return [f"{'systemctl --user' if app.user_unit else 'sudo systemctl'} restart -- {shlex.quote(app.service)}"]
    if lead.advice not in ("cpu.build", "driver.too-old", "arch.no-kernel-image") or app.container:
        return []
    python = powershell_word(app.program) if evidence.system == "windows" else shlex.quote(app.program)
    if app.engine == "pytorch" and not evidence.machine.host.jetson and evidence.vendor in ("nvidia", "amd"):
        build = re.match(r"the (cu\d+) build", torch_build(evidence)) if evidence.vendor == "nvidia" else None
        backend = build[1] if build else "auto"
        return [f"uv pip install --python {python} --reinstall-package torch --torch-backend {backend} torch"]
    if app.engine == "llama-cpp-python" and evidence.system != "windows":
        flag = word("-DGGML_{ggml-backend}=on", evidence, {})
        return [f"CMAKE_ARGS={flag} {python} -m pip install --force-reinstall --no-cache-dir llama-cpp-python"]
    return []
