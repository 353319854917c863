"""Causes particular to WSL and containers, and the machine that has no GPU at all."""

from doctor.checks import advice, facts
from doctor.checks.advice import finding
from doctor.checks.statuses import Nvml
from doctor.search_path import WSL_LIB
from doctor.snapshot import Snapshot
from engine.driver.records import Fault
from feed.findings import Finding, Severity

_START_WITH_GPUS = (
    "Start the container with `--gpus all` (Podman: `--device nvidia.com/gpu=all`; Apptainer: `--nv`; Kubernetes: "
    "a `nvidia.com/gpu` limit). The host needs the NVIDIA Container Toolkit."
)


def wsl_without_device(snapshot: Snapshot, fault: Fault) -> Finding | None:
    wsl = snapshot.host.wsl
    if wsl is None or wsl.dxg:
        return None
    evidence = [f"kernel {snapshot.host.kernel}", "/dev/dxg does not exist", *facts.fault_lines(snapshot, fault)]
    if wsl.version == 1:
        fix = "In Windows, run `wsl --list` for this distribution's name, then `wsl --set-version NAME 2`."
        return finding("wsl.no-gpu", "This is WSL1, which cannot use a GPU.", evidence, fix)
    if snapshot.host.container:
        # Docker Desktop's containers run on the WSL2 kernel, and see /dev/dxg only when they are given a GPU.
        severity: Severity = "error" if "NVIDIA_VISIBLE_DEVICES" in snapshot.env else "warning"
        fix = "Start it with `--gpus all`. Windows needs an NVIDIA driver; the container and WSL2 need none."
        return finding("container.no-gpu", "This container was started without any GPU.", evidence, fix, (), severity)
    if wsl.gpu_disabled:
        fix = "Remove `enabled=false` under [gpu] in /etc/wsl.conf, then run `wsl --shutdown` in Windows."
        return finding("wsl.no-gpu", "The GPU is switched off in /etc/wsl.conf.", evidence, fix)
    return finding(
        "wsl.no-gpu",
        "Windows gives this WSL2 system no GPU.",
        evidence,
        f"Run `wsl --update` in Windows. {advice.reinstall_driver(snapshot)}",
    )


def wsl_without_driver(snapshot: Snapshot, fault: Fault) -> Finding | None:
    if not snapshot.host.wsl or fault.fatal or (fault.stage != "load" and fault.status != 100):
        return None
    evidence = [*facts.fault_lines(snapshot, fault), *facts.loader_lines(snapshot, "cuda"), *facts.nvml_lines(snapshot)]
    if fault.stage == "load":
        summary = f"{WSL_LIB} holds no libcuda: Windows has no NVIDIA driver that supports WSL2, or no NVIDIA GPU."
    else:
        summary = "The Windows driver offers WSL2 no CUDA device."
    fix = f"{advice.reinstall_driver(snapshot)} The card must be Pascal or later, and in WDDM mode."
    # A PC with only Intel or AMD graphics looks just like this, and nothing is wrong with it.
    return finding("wsl.no-gpu", summary, evidence, fix, severity="error" if facts.has_nvidia(snapshot) else "warning")


def container_without_gpu(snapshot: Snapshot, fault: Fault) -> Finding | None:
    if not snapshot.host.container or fault.fatal:
        return None
    asked = snapshot.env.get("NVIDIA_VISIBLE_DEVICES")
    evidence = [f"inside a container ({snapshot.host.container})", *facts.fault_lines(snapshot, fault)]
    evidence += [f"{name}={value}" for name, value in snapshot.env.items() if name.startswith("NVIDIA_")]
    if snapshot.nvml.cards:
        if fault.stage != "load":
            return None
        return finding(
            "container.no-gpu",
            "The container was given nvidia-smi's library, and not CUDA's.",
            [*evidence, *facts.nvml_lines(snapshot)],
            "Start it with NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        )
    given = [node for node in snapshot.kernel.nodes if node.path[-1].isdigit() or node.path == "/dev/dxg"]
    given = [node for node in given if not node.path.startswith("/dev/dri")]
    if given and fault.stage != "load":
        if Nvml.UNKNOWN not in facts.nvml_statuses(snapshot):
            return None
        return finding(
            "container.no-gpu",
            "The container has lost access to its GPU, as happens when systemd reloads on the host.",
            [*evidence, *facts.nvml_lines(snapshot)],
            "Restart the container. Passing the GPU through CDI, or Docker's cgroupfs driver, prevents it.",
        )
    # With a card that the host itself does not drive, the container is not the cause.
    host_drives = facts.module_loaded(snapshot)
    if not host_drives and (asked is None or any(facts.nvidia_cards(snapshot))):
        return None
    if fault.stage != "load" and fault.status != 100:
        return None
    lacks = "the driver's libraries" if given else "any GPU"
    evidence += ["the host's NVIDIA driver is running"] if host_drives else []
    return finding("container.no-gpu", f"This container was started without {lacks}.", evidence, _START_WITH_GPUS)


def no_gpu(snapshot: Snapshot, required: bool) -> list[Finding]:
    host, fault = snapshot.host, snapshot.cuda.fault
    if host.platform.startswith("macos"):
        summary, evidence, fix = "macOS has no CUDA or ROCm.", [], "Engines run on the CPU or through Metal here."
    else:
        summary, fix = "No NVIDIA or AMD GPU was found.", "Engines run on the CPU here."
        evidence = ["no NVIDIA card is on the PCI bus"] if snapshot.kernel.pci is not None and not host.wsl else []
        evidence += facts.fault_lines(snapshot, fault) if fault else []
        if host.container:
            fix += " If this container's host has a GPU, start it with `--gpus all`."
    found = [finding("gpu.none", summary, evidence, fix, severity="error" if required else "info")]
    if (cuda := facts.loaded(snapshot, "cuda")) and Nvml.DRIVER_NOT_LOADED in facts.nvml_statuses(snapshot):
        found.append(
            finding(
                "driver.not-loaded",
                "The driver's libraries are installed, but with no card its kernel module is not loaded.",
                [f"loaded: {facts.about(cuda)}", *facts.nvml_lines(snapshot)],
                "If this machine should have a card, check its seat and power, the firmware, and any passthrough.",
                severity="warning",
            )
        )
    return found
