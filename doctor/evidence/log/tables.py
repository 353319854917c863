"""The tables in `signs/`: what drivers, loaders and engines print, each message with an example and its source."""

import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from doctor.evidence.signs import Message, Sign
from feed.base.findings import FindingId

# Between signs of equal weight, the first wins.
_SIGNS = (
    "kernel",
    "driver",
    "containers",
    "other_gpus",
    "libraries",
    "build",
    "compiling",
    "packages",
    "launching",
    "embedders",
    "memory",
    "conversion",
    "checkpoint",
    "model",
    "network",
    "settings",
    "engine",
    "circumstances",
    "steps",
    "placement",
    "speed",
)
_FILES = (*_SIGNS, "stages", "wordings", "parts", "cues", "harmless", "numbers")


class Excuse(Struct, frozen=True, forbid_unknown_fields=True):
    why: str
    messages: tuple[Message, ...]


class Cue(Struct, frozen=True, forbid_unknown_fields=True):
    """Lines that mean something only beside others."""

    name: str
    messages: tuple[Message, ...]


class Part(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of an engine, and what its failure means."""

    summary: str
    advice: str
    messages: tuple[Message, ...]
    id: FindingId = "engine.bug"


class Tables(Struct, frozen=True, forbid_unknown_fields=True):
    sign: tuple[Sign, ...]
    wording: tuple[Sign, ...]
    """These are held only against the lines of vague signs. The first that fits wins."""
    part: tuple[Part, ...]
    cue: tuple[Cue, ...]
    harmless: tuple[Excuse, ...]
    cuda: tuple[Message, ...]
    nvml: tuple[Message, ...]
    """How return codes are printed by number."""


@cache
def tables() -> Tables:
    merged: dict[str, list[object]] = {}
    for name in _FILES:
        text = (Path(__file__).with_name("signs") / f"{name}.toml").read_text(encoding="utf-8")
        file = tomllib.loads(text)
        defaults = file.pop("defaults", {})
        for key, rows in file.items():
            merged.setdefault(key, []).extend(defaults | row if key == "sign" else row for row in rows)
    return msgspec.convert(merged, Tables)


def any_of(messages: Iterable[Message]) -> str:
    return "|".join(message.pattern for message in messages)


@cache
def cues() -> dict[str, str]:
    """Each one's pattern, by its name."""
    return {each.name: any_of(each.messages) for each in tables().cue}
