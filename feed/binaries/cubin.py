"""Single CUDA images: a cubin, which is an ELF file, and PTX, which is text."""

import re

from feed.binaries.elf import Elf
from feed.binaries.records import Code
from feed.binaries.region import Malformed, Region

_COMMENTS = re.compile(rb"//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.S)
_PTX_HEAD = re.compile(rb"\s*\.version\s+(\d{1,2})\.(\d)\s+\.target\s+(?:\w+\s*,\s*)*(?:sm|compute)_(\d{2,3}[af]?)\b")
_ABI_7_SPECIFIC = 0x800
_RELEASE = re.compile(rb"Cuda compilation tools, release (\d\d)\.")


def cubin_arch(elf: Elf) -> str:
    if elf.abi_version < 8:
        return f"sm_{elf.flags & 0xFF}{'a' if elf.flags & _ABI_7_SPECIFIC else ''}"
    number = elf.flags >> 8 & 0xFF
    # From ABI 8 the header has no suffix. The assembler's note repeats its own command line, which has.
    spelled = re.search(rb"-arch sm_%d([af])\b" % number, _tool_note(elf))
    return f"sm_{number}{spelled[1].decode() if spelled else ''}"


def cubin_toolkit(elf: Elf) -> int | None:
    """The major version of the toolkit that made it."""
    if release := _RELEASE.search(_tool_note(elf)):
        return int(release[1])
    # Before that note existed, the ELF version field held the release: 118, 126.
    return elf.version // 10 if elf.abi_version < 8 and 70 <= elf.version < 130 else None


def cubin_has_kernel(elf: Elf) -> bool:
    return any(section.name.startswith(".text") for section in elf.sections)


def read_ptx(file: Region) -> Code | None:
    """The header of a PTX file, in whichever encoding an editor saved it."""
    head = file.peek(0, 16384)
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        head = head.decode("utf-16", errors="replace").encode()
    if b".version" not in head:
        return None
    head = _COMMENTS.sub(b" ", head.removeprefix(b"\xef\xbb\xbf"))
    if match := _PTX_HEAD.match(head):
        return Code(f"compute_{match[3].decode()}", file.size, (int(match[1]), int(match[2])))
    if re.match(rb"\s*\.version\s+\d+\.\d+\s*(\.target\b|\Z)", head):
        raise Malformed("its PTX header names no target")
    return None


def ptx_has_kernel(text: bytes) -> bool:
    return b".entry" in text or b".func" in text


def _tool_note(elf: Elf) -> bytes:
    return next((note.peek(0, 4096) for note in elf.named(".note.nv.tkinfo")), b"")
