"""Compares the fatbin reader with NVIDIA's cuobjdump, image by image.

    python scripts/compare_cuobjdump.py [--cuobjdump PROGRAM] FILE...

Exits 1 if the two differ in any way that is not a known miss of cuobjdump's.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from feed.binaries.read import opened, read_binary

_LISTED = re.compile(r"^(ELF|PTX) file +\d+: .*\.sm_(\d+[af]?)\.(?:cubin|ptx)\s*$", re.M)


def theirs(cuobjdump: str, file: Path) -> Counter[str]:
    listing = subprocess.run([cuobjdump, "--list-elf", "--list-ptx", file], capture_output=True, text=True).stdout
    return Counter(f"{'sm' if kind == 'ELF' else 'compute'}_{arch}" for kind, arch in _LISTED.findall(listing))


def carved(cuobjdump: str, file: Path) -> Counter[str]:
    """cuobjdump on Linux sees no device code in a DLL, so it is given the containers, cut out by their magic alone."""
    data = file.read_bytes()
    headers = re.finditer(rb"\x50\xed\x55\xba\x01\0\x10\0(.{8})", data, re.S)
    with tempfile.TemporaryDirectory() as scratch:
        joined = Path(scratch, "carved.fatbin")
        joined.write_bytes(b"".join(data[at.start() : at.end() + int.from_bytes(at[1], "little")] for at in headers))
        return theirs(cuobjdump, joined)


def ours(file: Path) -> tuple[Counter[str], str]:
    """Every image, those of link stubs included, since cuobjdump lists them too; and the file's format."""
    with opened(file, str(file)) as region:
        binary = read_binary(region, file.name)
    if binary is None:
        sys.exit(f"{file} is no binary")
    archs = (code.arch for module in binary.modules for code in module.codes)
    return Counter(arch for arch in archs if arch.startswith(("sm_", "compute_"))), binary.format


def compare(cuobjdump: str, file: Path) -> tuple[bool, str]:
    (found, format), listed = ours(file), theirs(cuobjdump, file)
    totals = f"{found.total()} images, cuobjdump lists {listed.total()}"
    if format == "PE" and not listed:
        listed = carved(cuobjdump, file)
        totals += f" in the DLL and {listed.total()} in its containers"
    if found == listed:
        return True, f"{totals}: the same"
    if Counter(arch.removesuffix("f") for arch in found.elements()) == Counter(
        arch.removesuffix("f") for arch in listed.elements()
    ):
        return True, f"{totals}: the same, but cuobjdump drops the f of {' '.join(found - listed)}"
    return False, f"{totals}: only here {dict(found - listed)}, only there {dict(listed - found)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuobjdump", default="cuobjdump")
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    failed = False
    for file in arguments.files:
        agreed, text = compare(arguments.cuobjdump, file)
        print(f"{'ok  ' if agreed else 'FAIL'} {file}: {text}", flush=True)
        failed |= not agreed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
