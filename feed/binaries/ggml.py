"""What llama.cpp's binaries tell of themselves: the CPU features compiled in, and the model architectures known."""

import re
from collections.abc import Mapping

from feed.binaries.elf import Elf, Section
from feed.binaries.region import Region

FEATURE_PREFIX = "ggml_cpu_has_"
_FEATURES = {
    "sse3": "pni",
    "ssse3": "ssse3",
    "avx": "avx",
    "avx2": "avx2",
    "avx_vnni": "avx_vnni",
    "bmi2": "bmi2",
    "f16c": "f16c",
    "fma": "fma",
    "avx512": "avx512f",
    "avx512_vbmi": "avx512vbmi",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx_int8": "amx_int8",
    "fp16_va": "asimdhp",
    "dotprod": "asimddp",
    "matmul_int8": "i8mm",
    "sve": "sve",
}
"""ggml's name for a feature, and that of /proc/cpuinfo."""

# `return 1`, with or without a landing pad and a frame. Any other body is a test at run time, and asks nothing.
_RETURNS_ONE = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?(?:\x55\x48\x89\xe5)?(?:\xb8\x01\0\0\0|\x6a\x01\x58)\x5d?\xc3"
    rb"|(?:\x5f\x24\x03\xd5)?\x20\x00\x80\x52\xc0\x03\x5f\xd6"
)

_ANCHOR, _LAST = b"gptneox\0", "(unknown)"
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_MAX_ARCHS = 1024
_RELA = 4
_LEA = re.compile(rb"[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]")
_LEA_THEN_STORE = re.compile(rb"\x48\x8d\x05(....)\x48\x89\x84\x24(....)", re.S)


def cpu_features(functions: Mapping[str, Region]) -> frozenset[str]:
    """Each `ggml_cpu_has_*` function is compiled to a constant, which says what the compiler was allowed to use."""
    return frozenset(
        feature
        for name, feature in _FEATURES.items()
        if (code := functions.get(FEATURE_PREFIX + name)) and _RETURNS_ONE.match(code.peek(0, 24))
    )


def model_archs(elf: Elf) -> tuple[str, ...] | None:
    """The names in llama.cpp's table of architectures, or None unless the whole table was read.

    The strings alone would not do: the linker stores `bert` inside `nomic-bert`, and shares others with
    unrelated code. So this follows the table's pointers, from a name that every version has to both ends.
    """
    data = next((section for section in elf.sections if section.name == ".rodata"), None)
    if data is None or not elf.wide or elf.order != "<":
        return None
    strings = elf.file.part(data.offset, data.size, "the section .rodata")
    anchor = next(strings.find(_ANCHOR), None)
    if anchor is None:
        return None
    for slots in (_relocated_slots(elf),):
        for slot in [slot for slot, address in slots.items() if address == data.address + anchor][:8]:
            if names := _table_around(slot, slots, strings, data):
                return names
    return None


def _relocated_slots(elf: Elf) -> dict[int, int]:
    """Where the table is static data: the address of each pointer that the loader fills in, and its target."""
    table = next((section for section in elf.sections if section.name == ".rela.dyn"), None)
    if table is None or table.size > 8_000_000:
        return {}
    rows = elf.file.table("<Q4xIQ", table.offset, table.size // 24, "the relocations")
    return {slot: address for slot, symbol, address in rows if not symbol}


def _table_around(slot: int, slots: Mapping[int, int], strings: Region, data: Section) -> tuple[str, ...] | None:
    """Rows are an enum and a pointer, 16 bytes. The first is `llama`, or `clip` before it; the last is `(unknown)`."""

    def name(place: int) -> str:
        offset = slots.get(place, -1) - data.address
        return strings.text(offset, 80) if 0 <= offset < data.size else ""

    first = next((place for place in range(slot, slot - 16 * 32, -16) if name(place) == "llama"), None)
    if first is None:
        return None
    names = ["clip"] if name(first - 16) == "clip" else []
    for place in range(first, first + 16 * _MAX_ARCHS, 16):
        if (found := name(place)) == _LAST:
            # A fork may have added rows outside the two ends. Then the list would lack them.
            before = name(first - 16 * (1 + (names[0] == "clip")))
            return None if _NAME.fullmatch(name(place + 16)) or _NAME.fullmatch(before) else tuple(sorted(set(names)))
        if not _NAME.fullmatch(found):
            return None
        names.append(found)
    return None
