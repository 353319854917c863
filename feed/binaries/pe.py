"""PE: the sections, imports and exports of Windows programs and DLLs."""

from collections.abc import Iterator
from typing import NamedTuple

from feed.binaries.records import Links, Role
from feed.binaries.region import Malformed, Region

_CPUS = {0x14C: "i386", 0x8664: "x86_64", 0xAA64: "aarch64"}
_IS_DLL = 0x2000
_DIRECTORIES_AT = {0x10B: 96, 0x20B: 112}
_EXPORTS, _IMPORTS = 0, 1
_MAX_LINKS = 4096


class _Section(NamedTuple):
    name: bytes
    virtual_size: int
    address: int
    size: int
    offset: int


def is_pe(file: Region) -> bool:
    """Two letters are too weak a sign, so this also wants the PE signature, or the stub that linkers write."""
    head = file.peek(0, 128)
    if not head.startswith(b"MZ"):
        return False
    return file.peek(int.from_bytes(head[60:64], "little"), 4) == b"PE\0\0" or head.startswith(b"MZ\x90\0")


class Pe:
    def __init__(self, file: Region) -> None:
        self.file = file
        (start,) = file.fields("<I", 60, "the DOS header")
        signature, machine, count, optional_size, flags = file.fields("<4sHH12xHH", start, "the PE header")
        optional = file.part(start + 24, optional_size, "the PE header")
        (magic,) = optional.fields("<H", 0, "the PE header")
        if signature != b"PE\0\0" or magic not in _DIRECTORIES_AT:
            raise Malformed("its PE header is of no known kind")
        self.cpu = _CPUS.get(machine, f"machine{machine}")
        self.role: Role = "library" if flags & _IS_DLL else "program"
        (directories,) = optional.fields("<I", _DIRECTORIES_AT[magic] - 4, "the PE header")
        rows = optional.table("<I4x", _DIRECTORIES_AT[magic], min(directories, 2), "the PE header")
        self._directories = {index: address for index, (address,) in enumerate(rows) if address}
        rows = file.table("<8sIIII16x", start + 24 + optional_size, count, "the section table")
        self._sections = [section for row in rows if (section := _Section(*row)).size]
        for section in self._sections:
            file.part(section.offset, section.size, "a section")

    def named(self, *names: str) -> Iterator[Region]:
        """Sections by their ELF names, which a linked PE file cuts to 8 characters."""
        wanted = [name.encode()[:8].ljust(8, b"\0") for name in names]
        for section in self._sections:
            if section.name in wanted:
                yield self.file.part(
                    section.offset, min(section.size, section.virtual_size or section.size), "a section"
                )

    def links(self) -> Links:
        """Only what must be there at start: a delay-loaded DLL may never be asked for."""
        if _IMPORTS not in self._directories:
            return Links()
        table = self._mapped(self._directories[_IMPORTS])
        needed = []
        for index in range(_MAX_LINKS):
            (name,) = table.fields("<12xI4x", index * 20, "the import table")
            if not name:
                break
            needed.append(self._mapped(name).text(0, 260))
        return Links(needed=tuple(dict.fromkeys(needed)))

    def functions(self, prefix: str) -> dict[str, Region]:
        """The code of each export whose name has this prefix."""
        if _EXPORTS not in self._directories:
            return {}
        exports = self._mapped(self._directories[_EXPORTS])
        count, addresses, names, ordinals = exports.fields("<24xIIII", 0, "the export table")
        found = {}
        for index, (place,) in enumerate(self._mapped(names).table("<I", 0, count, "the exports") if count else ()):
            if (name := self._mapped(place).text(0, 256)).startswith(prefix):
                (ordinal,) = self._mapped(ordinals).fields("<H", index * 2, "the exports")
                (address,) = self._mapped(addresses).fields("<I", ordinal * 4, "the exports")
                found[name] = self._mapped(address)
        return found

    def _mapped(self, address: int) -> Region:
        self.file.budget.step(len(self._sections) // 16)
        for section in self._sections:
            if 0 <= (skipped := address - section.address) < section.size:
                return self.file.part(section.offset + skipped, section.size - skipped, "a section")
        raise Malformed("its import or export table points outside the file")
