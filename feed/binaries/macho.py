"""Mach-O, as far as it tells the platform and the linked libraries. No CUDA or HIP code runs on today's macOS."""

from feed.binaries.records import Binary, Links, Role
from feed.binaries.region import Malformed, Region

_THIN, _UNIVERSAL = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"
_ARM64 = 0x0100000C
_CPUS = {0x01000007: "x86_64", _ARM64: "aarch64"}
_ROLES: dict[int, Role] = {1: "object", 2: "program"}
_LOAD_DYLIB, _REEXPORT_DYLIB, _RPATH = 0xC, 0x8000001F, 0x8000001C


def is_macho(head: bytes) -> bool:
    # A Java class starts like a universal binary, with a version of 45 or more where that has a count.
    return head.startswith(_THIN) or (head.startswith(_UNIVERSAL) and 0 < int.from_bytes(head[4:8]) < 20)


def read_macho(file: Region) -> Binary:
    if file.peek(0, 4) == _UNIVERSAL:
        (count,) = file.fields(">I", 4, "the universal header")
        slices = file.table(">I4xII4x", 8, count, "the universal header")
        # Local engines are run on Apple silicon, so that slice speaks for the file.
        _, offset, length = max(slices, key=lambda row: row[0] == _ARM64)
        file = file.part(offset, length, "a slice")
    magic, cpu, kind, count, length = file.fields("<4sI4xIII8x", 0, "the Mach-O header")
    if magic != _THIN:
        return Binary(format="Mach-O", role="object")
    commands = file.part(32, length, "the load commands")
    needed: list[str] = []
    search: list[str] = []
    offset = 0
    for _ in range(count):
        command, length = commands.fields("<II", offset, "a load command")
        if length < 8:
            raise Malformed("one of its load commands is empty")
        if command in (_LOAD_DYLIB, _REEXPORT_DYLIB, _RPATH):
            (name,) = commands.fields("<I", offset + 8, "a load command")
            (search if command == _RPATH else needed).append(commands.text(offset + name, 1024))
        offset += length
    return Binary(
        format="Mach-O",
        role=_ROLES.get(kind, "library"),
        platform=f"macos-{_CPUS.get(cpu, f'machine{cpu}')}",
        links=Links(needed=tuple(needed), search=tuple(search), search_inherited=True),
    )
