"""Where an installed engine's fatbins lie, so that the driver can be asked to load them without the engine."""

from pathlib import Path

from msgspec import Struct

from feed.binaries import fatbin, names
from feed.binaries.contents import Found, read_folder
from feed.binaries.measure import own_binaries
from feed.binaries.read import opened
from feed.binaries.records import Module


class Image(Struct, frozen=True):
    """One fatbin container, as a range of the file at an absolute path."""

    path: str
    offset: int
    size: int


def images(root: Path, arch: str | None = None) -> list[Image]:
    """The engine's own fatbins, without stubs. With `arch`, those that hold it, largest image first."""
    modules = _modules(root)
    if arch:
        modules = [(found, module) for found, module in modules if _image_size(module, arch)]
        modules.sort(key=lambda pair: -_image_size(pair[1], arch))
    return [Image(str(found.file), module.offset, module.size) for found, module in modules]


def sample_image(root: Path, arch: str) -> Image | None:
    """The quickest to load of those with a real kernel for `arch`. Many small ones hold only constant tables."""
    candidates = [(found, module) for found, module in _modules(root) if _image_size(module, arch)]
    # Of a library's builds for several CUDA versions, the oldest loads on every driver that any of them does.
    candidates.sort(key=lambda pair: (_runtime(pair[0]), _image_size(pair[1], arch)))
    for found, module in candidates:
        with opened(found.file, found.name) as file:
            entries = fatbin.container_at(file, module.offset).entries
            if any(entry.has_kernel() for entry in entries if entry.code.arch == arch):
                return Image(str(found.file), module.offset, module.size)
    return None


def _modules(root: Path) -> list[tuple[Found, Module]]:
    return [
        (found, module)
        for found in own_binaries(read_folder(root))
        if found.binary.format in ("ELF", "PE", "fatbin") and found.binary.role != "object"
        for module in found.binary.modules
        if module.backend == "cuda" and not module.stub
    ]


def _image_size(module: Module, arch: str) -> int:
    return max((code.size for code in module.codes if code.arch == arch), default=0)


def _runtime(found: Found) -> int:
    return max(
        filter(None, map(names.cuda_runtime_major, found.binary.links.needed)), default=found.binary.toolkit or 0
    )
