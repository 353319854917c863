"""Which of PyTorch's builds fits a card and its driver, and when the driver must be updated first."""

from doctor.diagnosis.rules.facts import cuda_version
from doctor.evidence.known import Evidence
from feed.hardware import lookup
from feed.hardware.device import Version

# PyTorch's builds, newest first, each with the oldest chip that it holds code for.
_BUILDS = (((13, 0), 75), ((12, 8), 75), ((12, 6), 50), ((11, 8), 37))
# The last release that each of these is made for, by the support matrix in PyTorch's RELEASE.md.
_LAST_RELEASES = {(12, 8): "2.11", (11, 8): "2.7"}
_WITHOUT_A_DRIVER = (12, 8)
_OLDEST_FOR_ENGINES = (12, 0)


def torch_build(evidence: Evidence) -> str:
    """Words for it, such as "the cu128 build"."""
    if not _archs(evidence) and not cuda_version(evidence.machine):
        return "a CUDA build: cu128 or later for an RTX 50 card, cu126 for a GTX 10 card or older"
    if not (cuda := _torch_cuda(evidence)):
        return "a build that lists this card"
    name = f"the cu{cuda[0]}{cuda[1]} build"
    if wanted := driver_for_torch(evidence):
        return f"{name}, which needs {wanted}"
    return f"{name} of PyTorch {_LAST_RELEASES[cuda]} or earlier" if cuda in _LAST_RELEASES else name


def driver_for_torch(evidence: Evidence) -> str | None:
    """Words for the driver that this build needs, if the machine's cannot run it."""
    return _driver_for(_torch_cuda(evidence), evidence)


def driver_for_engines(evidence: Evidence) -> str | None:
    """The same for an engine's released CUDA build."""
    return _driver_for(_OLDEST_FOR_ENGINES, evidence)


def _driver_for(cuda: Version | None, evidence: Evidence) -> str | None:
    have, host = cuda_version(evidence.machine), evidence.machine.host
    if not (cuda and have) or cuda[0] <= have[0] or host.jetson:
        return None
    return lookup.driver_wanted(cuda, "wsl" if host.wsl else evidence.system)


def _archs(evidence: Evidence) -> list[str]:
    return [gpu.value.arch for gpu in evidence.gpus if gpu.value.vendor == "nvidia" and gpu.value.arch]


def _torch_cuda(evidence: Evidence) -> Version | None:
    archs = _archs(evidence)
    oldest_chip = min((int(arch.removeprefix("sm_")) for arch in archs), default=75)
    needed = max((toolkits[0] for arch in archs if (toolkits := lookup.toolkits_for(arch))), default=(0, 0))
    fitting = [cuda for cuda, lowest in _BUILDS if cuda >= needed and lowest <= oldest_chip]
    # A driver runs every build of its own major version, and of earlier ones.
    limit = cuda_version(evidence.machine) or _WITHOUT_A_DRIVER
    runs = [cuda for cuda in fitting if cuda <= limit and cuda[0] == limit[0]]
    runs += [cuda for cuda in reversed(fitting) if cuda[0] == limit[0]]
    runs += [cuda for cuda in fitting if cuda[0] < limit[0]]
    return next(iter(runs or fitting[-1:]), None)
