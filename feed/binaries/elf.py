"""ELF: sections, symbols, and what the dynamic loader reads. Both classes and both byte orders."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from feed.binaries.records import Links, Role
from feed.binaries.region import Malformed, Region

MAGIC = b"\x7fELF"
MACHINE_CUDA, MACHINE_AMDGPU = 190, 224
_CPUS = {3: "i386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_OBJECT, _EXECUTABLE = 1, 2
_LOAD, _DYNAMIC, _INTERPRETER, _PROPERTIES = 1, 2, 3, 0x6474E553
_SYMTAB, _NOBITS, _DYNSYM = 2, 8, 11
_NEEDED, _STRTAB, _SONAME, _RPATH, _RUNPATH = 1, 5, 14, 15, 29
_VERDEF, _VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
_WEAK = 2
_MAX_LINKS = 4096

# Each x86-64 level adds to the one before. The names are those of /proc/cpuinfo.
_ISA_NEEDED = struct.pack("<II", 0xC0008002, 4)
_ISA_LEVELS = (
    (),
    ("cx16", "popcnt", "pni", "ssse3", "sse4_1", "sse4_2"),
    ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"),
    ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
)


class Section(NamedTuple):
    name: str
    kind: int
    address: int
    offset: int
    size: int
    link: int


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


class Elf:
    def __init__(self, file: Region) -> None:
        self.file = file
        identity = file.read(0, 16, "the ELF header")
        if identity[4] not in (1, 2) or identity[5] not in (1, 2):
            raise Malformed("its ELF header names no known word size and byte order")
        self.wide = identity[4] == 2
        self.order = "<" if identity[5] == 1 else ">"
        self.abi_version = identity[8]
        header = file.fields(self._layout("HHI8xQQI4xH2xHH", "HHI4xIII4xH2xHH"), 16, "the ELF header")
        self.kind, self.machine, self.version, segments_at, sections_at, self.flags = header[:6]
        segments, sections, names = header[6:]
        layout = self._layout("I4xQQ8xQ16x", "III4xI12x")
        self._segments = [_Segment(*row) for row in file.table(layout, segments_at, segments, "the segment table")]
        file.budget.step(segments)
        self._loads = [segment for segment in self._segments if segment.kind == _LOAD and segment.size]
        for segment in self._loads:
            file.part(segment.offset, segment.size, "a segment")
        self.sections = self._read_sections(sections_at, sections, names) if sections_at else []

    @property
    def cpu(self) -> str:
        return _CPUS.get(self.machine, f"machine{self.machine}")

    def role(self, links: Links) -> Role:
        if self.kind == _OBJECT:
            return "object"
        # A position-independent program differs from a library by asking for an interpreter. So does libc.
        starts = not links.soname and any(segment.kind == _INTERPRETER for segment in self._segments)
        return "program" if self.kind == _EXECUTABLE or starts else "library"

    def named(self, *names: str) -> Iterator[Region]:
        for section in self.sections:
            if section.name in names and section.kind != _NOBITS:
                yield self.file.part(section.offset, section.size, f"the section {section.name}")

    def at(self, address: int) -> Region | None:
        """The file's bytes from a virtual address to the end of its segment."""
        self.file.budget.step(len(self._loads) // 16)
        for segment in self._loads:
            if 0 <= (skipped := address - segment.address) < segment.size:
                return self.file.part(segment.offset + skipped, segment.size - skipped, "a segment")
        return None

    def functions(self, prefix: str) -> dict[str, Region]:
        """The code of each symbol that is defined here and whose name has this prefix."""
        for kind in (_DYNSYM, _SYMTAB):
            table = next((section for section in self.sections if section.kind == kind), None)
            if table is None or table.link >= len(self.sections):
                continue
            strings = self.sections[table.link]
            names = self.file.part(strings.offset, strings.size, "the symbol names")
            if not (places := set(names.find(prefix.encode()))):
                continue
            layout = self._layout("I2xHQ8x", "II6xH")
            found = {}
            for row in self.file.table(layout, table.offset, table.size // struct.calcsize(layout), "the symbols"):
                if row[0] in places:
                    section, address = row[1:] if self.wide else row[:0:-1]
                    if section and (code := self.at(address)):
                        found[names.text(row[0], 256)] = code
            return found
        return {}

    def isa_features(self) -> frozenset[str]:
        """The x86-64 level that the linker recorded as needed, which glibc enforces."""
        notes = next((segment for segment in self._segments if segment.kind == _PROPERTIES), None)
        if self.cpu != "x86_64" or notes is None:
            return frozenset()
        match = re.search(re.escape(_ISA_NEEDED) + b"(.)", self.file.peek(notes.offset, min(notes.size, 4096)), re.S)
        levels = _ISA_LEVELS[: (match[1][0] & 0xF).bit_length()] if match else ()
        return frozenset(feature for level in levels for feature in level)

    def links(self) -> Links:
        dynamic = next((segment for segment in self._segments if segment.kind == _DYNAMIC), None)
        if dynamic is None:
            return Links()
        layout = self._layout("QQ", "II")
        count = min(dynamic.size // struct.calcsize(layout), _MAX_LINKS)
        tags: dict[int, list[int]] = {}
        for tag, value in self.file.table(layout, dynamic.offset, count, "the dynamic section"):
            if tag == 0:
                break
            tags.setdefault(tag, []).append(value)
        if _STRTAB not in tags:
            return Links()
        names = self._mapped(tags[_STRTAB][0])
        search = tags.get(_RUNPATH) or tags.get(_RPATH, [])
        return Links(
            needed=tuple(names.text(name) for name in tags.get(_NEEDED, [])),
            soname=names.text(tags[_SONAME][0]) if _SONAME in tags else None,
            search=tuple(filter(None, names.text(search[0], 32768).split(":"))) if search else (),
            search_inherited=_RUNPATH not in tags,
            wants=frozenset(self._wanted(tags[_VERNEED][0], names) if _VERNEED in tags else ()),
            offers=frozenset(self._offered(tags[_VERDEF][0], names) if _VERDEF in tags else ()),
        )

    def _wanted(self, address: int, names: Region) -> Iterator[str]:
        table = self._mapped(address)
        for library, (first,) in self._chain(table, 0, "8xII"):
            for _, (flags, name) in self._chain(table, library + first, "4xH2xII"):
                if not flags & _WEAK:
                    yield names.text(name, 256)

    def _offered(self, address: int, names: Region) -> Iterator[str]:
        table = self._mapped(address)
        for version, (first,) in self._chain(table, 0, "12xII"):
            yield names.text(table.fields(self.order + "I", version + first, "a symbol version")[0], 256)

    def _chain(self, table: Region, offset: int, layout: str) -> Iterator[tuple[int, list[int]]]:
        """Records whose last field is the distance to the next one."""
        while True:
            *fields, following = table.fields(self.order + layout, offset, "a symbol version")
            yield offset, fields
            if not following:
                return
            offset += following

    def _mapped(self, address: int) -> Region:
        if (region := self.at(address)) is None:
            raise Malformed("its dynamic section points outside the file")
        return region

    def _layout(self, wide: str, narrow: str) -> str:
        return self.order + (wide if self.wide else narrow)

    def _read_sections(self, offset: int, count: int, names_index: int) -> list[Section]:
        layout = self._layout("II8xQQQI20x", "II4xIIII12x")
        # Past 65,279 sections, both numbers move into the first entry.
        *_, extended_count, extended_index = self.file.fields(layout, offset, "the section table")
        count = count or extended_count
        names_index = extended_index if names_index == 0xFFFF else names_index
        self.file.budget.step(count // 16)
        rows = list(self.file.table(layout, offset, count, "the section table"))
        if names_index >= len(rows):
            raise Malformed("its section table has no names")
        names = self.file.read(rows[names_index][3], rows[names_index][4], "the section names")
        return [Section(names[row[0] : row[0] + 64].partition(b"\0")[0].decode("latin-1"), *row[1:]) for row in rows]
