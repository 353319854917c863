"""AMD device code: Clang's offload bundles, plain or compressed (CCOB 1 to 3), and bare code objects."""

import io
import re
from collections.abc import Iterator

from feed.binaries.elf import Elf
from feed.binaries.packing import unpack
from feed.binaries.records import Code, Module, Packing
from feed.binaries.region import Malformed, OverLimit, Region

PLAIN, COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_MAX_TARGETS = 256
_MAX_ID = 256
_TABLE_SIZE = 32 + _MAX_TARGETS * (24 + _MAX_ID)
_ALIGNMENT = 4096
_METHODS: dict[int, Packing] = {0: "zlib", 1: "zstd"}
_HEADERS = {1: (20, ""), 2: (24, "<I"), 3: (32, "<Q")}
"""For each CCOB version, the size of its header and the layout of its total size."""
_BUNDLE_START = re.compile(rb"CCOB[\x01-\x03]\x00[\x00\x01]\x00|__CLANG_")
_TARGET = re.compile(rb"-amdhsa-(?:[a-z]*-)?(gfx[0-9a-f]{1,4}(?:-\d)?(?:-generic)?(?::[a-z]+[+-])*|amdgcnspirv)")


def bundles(section: Region) -> Iterator[Module]:
    offset = 0
    while (offset := section.skip_zeros(offset)) < section.size:
        rest = section.part(offset, section.size - offset, "a HIP bundle")
        if rest.peek(0, 4) == COMPRESSED:
            codes, length = _compressed(rest)
        else:
            codes, length = _table(rest, "none")
            rest.part(0, length, "a HIP bundle")
        yield Module(backend="hip", offset=rest.start, size=length, codes=codes, stub=not codes)
        offset += length


def code_object(elf: Elf) -> Module:
    """A `.hsaco` or `.co` file. From version 4 of the format, its metadata note spells out the target."""
    targets = (_TARGET.search(note.read(0, note.size, "a note")) for note in elf.named(".note"))
    codes = tuple(Code(match[1].decode(), elf.file.size) for match in targets if match)
    return Module(backend="hip", offset=elf.file.start, size=elf.file.size, codes=codes, stub=not codes)


def _table(bundle: Region, packing: Packing) -> tuple[tuple[Code, ...], int]:
    """The device targets of a plain bundle, and its size."""
    magic, count = bundle.fields("<24sQ", 0, "a HIP bundle")
    if magic != PLAIN:
        raise Malformed("a HIP bundle in it does not start with a bundle's header")
    if count > _MAX_TARGETS:
        raise OverLimit(f"a HIP bundle in it has over {_MAX_TARGETS} targets")
    codes = []
    offset = end = 32
    for _ in range(count):
        start, length, id_size = bundle.fields("<QQQ", offset, "a HIP bundle's table")
        if id_size > _MAX_ID:
            raise OverLimit(f"a HIP target's name in it is over {_MAX_ID} bytes")
        target = _TARGET.search(bundle.read(offset + 24, id_size, "a HIP bundle's table"))
        if target and length:
            codes.append(Code(target[1].decode(), length, packing=packing))
        offset += 24 + id_size
        end = max(end, offset, start + length)
    return tuple(codes), end


def _compressed(rest: Region) -> tuple[tuple[Code, ...], int]:
    version, method = rest.fields("<4xHH", 0, "a HIP bundle")
    if version not in _HEADERS or method not in _METHODS:
        raise Malformed(f"it has a compressed HIP bundle of version {version}, method {method}, which is not known")
    header_size, layout = _HEADERS[version]
    # The letters CCOB can occur inside packed data, so the stated size is the only safe way to the next bundle.
    length = rest.fields(layout, 8, "a HIP bundle")[0] if layout else _distance_to_next(rest)
    packed = rest.part(header_size, length - header_size, "a HIP bundle")
    head = unpack(packed, _METHODS[method], _TABLE_SIZE)
    codes, _ = _table(Region(io.BytesIO(head), 0, len(head), rest.budget), _METHODS[method])
    return codes, length


def _distance_to_next(rest: Region) -> int:
    """Version 1 states no size. Bundles are aligned, so look for a whole header at each boundary."""
    for offset in range(_ALIGNMENT, rest.size, _ALIGNMENT):
        rest.budget.hold(_ALIGNMENT // 16)
        if _BUNDLE_START.match(rest.peek(offset, 8)):
            return offset
    return rest.size
