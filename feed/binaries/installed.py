"""Which of the libraries that a package leaves to the machine this machine has."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from feed.binaries.contents import Contents
from feed.binaries.linkage import Library, Linkage, newest_version


class Installed(Struct, frozen=True):
    present: frozenset[str]
    libstdcxx: str | None = None
    """The newest GLIBCXX version of the libstdc++ that the package would get from this machine."""


def look_for(linkage: Linkage, platform: str) -> Installed:
    reader = Contents(Path(), confined=False)
    present = set()
    libstdcxx = None
    for library in linkage.outside:
        candidates = (reader.add(path, deep=False) for path in _candidates(library))
        # The loader passes over a library of another word size or processor.
        if found := next((each for each in candidates if each and each.binary.platform == platform), None):
            present.add(library.name)
            libstdcxx = libstdcxx or newest_version(found.binary.links.offers, "GLIBCXX")
    return Installed(frozenset(present), libstdcxx)


def _candidates(library: Library) -> Iterator[Path]:
    if sys.platform == "win32":
        system = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
        # Only the bare name: a path inside a binary could name a network share.
        name = os.path.basename(library.name)
        yield from (Path(folder, name) for folder in (system, *os.get_exec_path()) if folder)
        return
    name = library.name.removeprefix("@rpath/")
    folders = [*library.search, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    yield from (Path(folder, name) for folder in folders if folder)
    yield from (Path(path) for path in _cached_paths() if path.endswith(f"/{name}"))
    triplet = f"{os.uname().machine}-linux-gnu"
    yield from (Path(root, folder, name) for folder in (f"lib/{triplet}", "lib64", "lib") for root in ("/", "/usr"))


@functools.cache
def _cached_paths() -> list[str]:
    """Each version of the loader's cache ends in a table of strings that holds the full paths."""
    try:
        return [os.fsdecode(word) for word in Path("/etc/ld.so.cache").read_bytes().split(b"\0") if word[:1] == b"/"]
    except OSError:
        return []
