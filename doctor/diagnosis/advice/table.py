"""Words advice from the tables beside this file.

`fixes/` has an entry for each finding's id and each narrower cause, and `terms.toml` the steps that they share.
An entry has variants, each named for the circumstances in which it holds: an app, a system, a GPU's maker, `wsl`,
`container`, `kubernetes`, `jetson`, `localai`, `vulkan`, `amdvlk`, `from-source`, `layers-asked` or `stale`, joined by
`+`. Of those that hold, the one that names most wins, then the first; `any` always holds. `{name}` in a text stands for
a value from the rule or for another entry, and `{Name}` starts a sentence with it.

What stands in `[[` and `]]` is left out where the driver was tested: the steps that a test has ruled out, or gives as
commands.
"""

import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec import Struct

from doctor.diagnosis.advice.wheels import driver_for_engines, driver_for_torch, torch_build
from doctor.diagnosis.rules.advice import reinstall_driver
from doctor.diagnosis.rules.stale import is_stale
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Blame
from feed.base.findings import FindingId

Variants = dict[str, str]

BLANK = re.compile(r"\{([\w.-]+)\}")
_FOR_THE_OWNER = re.compile(r"driver|device\.(?:lost|busy)|find-gpu")
_UNTESTED = re.compile(r"\[\[(.*?)\]\]")


class Cause(Struct, frozen=True, array_like=True):
    blame: Blame
    words: str
    """They complete "Or, less likely: "."""
    decide: str
    """The command that confirms it."""


class Table(Struct, frozen=True):
    causes: dict[FindingId, Cause]
    entries: dict[str, Variants]


@cache
def table() -> Table:
    folder = Path(__file__).parent
    causes = _read(folder / "causes.toml")
    files = (*folder.glob("fixes/*.toml"), folder / "terms.toml", folder / "apps.toml")
    texts = {name: entry for file in files for name, entry in _read(file).items()}
    entries = {name: {"any": entry} if isinstance(entry, str) else entry for name, entry in texts.items()}
    return msgspec.convert({"causes": causes, "entries": entries}, Table)


def _read(file: Path) -> dict[str, object]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def circumstances(evidence: Evidence) -> set[str]:
    host = evidence.machine.host
    states = {"wsl": host.wsl, "container": host.container, "stale": is_stale(evidence.run)}
    states |= {"kubernetes": host.container == "kubernetes", "jetson": host.jetson}
    backends = evidence.run.backends_loaded or evidence.run.backends_named
    states["vulkan"] = bool(backends and "vulkan" in backends.value)
    states["layers-asked"] = evidence.run.asks_for_layers
    states |= {name: bool(evidence.shown(name)) for name in ("localai", "amdvlk", "from-source")}
    named = {"any", evidence.run.app, evidence.system, evidence.vendor}
    return {name for name in named if name} | {name for name, holds in states.items() if holds}


def word(text: str, evidence: Evidence, values: Mapping[str, str], *, tested: bool = False) -> str:
    """Fill the blanks of `text`. A value may come from a log, so blanks in it stay as they are."""
    holding = circumstances(evidence)
    known = {"torch-build": torch_build(evidence), "nvidia-driver": reinstall_driver(evidence.machine), **values}
    if driver_for_torch(evidence):
        known["torch-for-driver"] = "an old release, built for the CUDA version that `nvidia-smi` shows"
    filled: list[str] = []

    def fill(blank: re.Match[str]) -> str:
        name = blank[1].lower()
        filled.append(name)
        if (words := known.get(name)) is None:
            entry = _variant(table().entries[name], holding)
            words = BLANK.sub(fill, _UNTESTED.sub("" if tested else r"\1", entry))
        return words[:1].upper() + words[1:] if blank[1][0].isupper() else words

    words = BLANK.sub(fill, text)
    return " ".join(f"{_on_a_cluster(filled, evidence)} {_driver_first(filled, evidence)} {words}".split())


def _on_a_cluster(filled: Sequence[str], evidence: Evidence) -> str:
    """For advice that would have the user of a shared machine change its driver, reboot it or switch it off."""
    if not evidence.shown("cluster") or not any(map(_FOR_THE_OWNER.match, filled)):
        return ""
    first = "try another node" if evidence.shown("job-has-a-gpu") else "ask for a GPU in the job, or try another node"
    return f"On a shared cluster, {first}; leave the driver, reboots and hardware to its administrators."


def _driver_first(filled: Sequence[str], evidence: Evidence) -> str:
    """For advice that names a build which this driver cannot run, before it says to update the driver."""
    needs = {"torch-build": driver_for_torch, "build-kind": driver_for_engines}
    before = takewhile(lambda name: name not in ("driver", "wanted"), filled)
    wanted = next(filter(None, (needs[name](evidence) for name in before if name in needs)), None)
    return f"Before any other build, install {wanted}: this driver cannot run current ones." if wanted else ""


def _variant(variants: Variants, holding: set[str]) -> str:
    fitting = [name for name in variants if set(name.split("+")) <= holding]
    return variants[max(fitting, key=lambda name: 0 if name == "any" else 1 + name.count("+"))]
