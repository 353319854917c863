"""Real engines from the bundled feed, downloaded once."""

import platform
import sys

import pytest

from feed.archives.unpacker import unpack_all
from feed.net.download import fetch_files
from feed.trust import registry
from tests.support.materials import cached


def bundled_offer(engine):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the bundled engines are built for Linux on x86-64")
    offers = registry.load("bundled").offers
    return next(each for each in offers if each.package.engine == engine and each.package.build.startswith("cpu"))


def archives(engine):
    offer = bundled_offer(engine)
    return cached(f"archives-{offer.package.id}", lambda folder: fetch_files(offer, folder))


def preload(engine, doctor_home):
    """Put the engine's archives where `setup` finds them, so that each test need not download them again."""
    (doctor_home / "downloads").mkdir(parents=True, exist_ok=True)
    for archive in archives(engine).iterdir():
        if archive.suffix != ".lock":
            (doctor_home / "downloads" / archive.name).write_bytes(archive.read_bytes())


def cpu_engine(engine="llama.cpp"):
    """The folder of its real CPU build."""
    offer = bundled_offer(engine)
    return cached(f"engine-{offer.package.id}", lambda folder: unpack_all(fetch_files(offer, archives(engine)), folder))
