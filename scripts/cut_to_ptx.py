"""Packs a llama.cpp CUDA install small enough to carry to a GPU machine that has no network.

    python scripts/cut_to_ptx.py INSTALL_FOLDER llama-ptx.tar.xz

It keeps llama-server and the libraries that it loads from the folder, without cudart and cuBLAS, which that machine
must have. Of the device code only the PTX stays, which is all that a card without machine code in the build can use.
"""

import io
import re
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

from feed.binaries.images import images

_CONTAINER_HEADER = 16
_PTX = 1


def only_ptx(container: bytes) -> bytes:
    """The same fatbin with its other entries gone, padded with zeros so that nothing after it moves."""
    kept, position = b"", _CONTAINER_HEADER
    while position < len(container):
        kind, _, header, payload = struct.unpack_from("<HHIQ", container, position)
        if kind == _PTX:
            kept += container[position : position + header + payload]
        position += header + payload
    return (container[:8] + struct.pack("<Q", len(kept)) + kept).ljust(len(container), b"\0") if kept else container


def main(root: Path, archive: Path) -> None:
    server = root / "bin/llama-server"
    listing = subprocess.run(["ldd", server], capture_output=True, text=True, check=True).stdout
    files = {"bin/llama-server": server} | {
        f"lib/{name}": Path(path).resolve()
        for name, path in re.findall(r"(\S+) => (/.+) \(0x", listing)
        if Path(path).resolve().is_relative_to(root) and not name.startswith(("libcudart", "libcublas"))
    }
    fatbins = images(root)
    with tarfile.open(archive, "w:xz") as tar:
        for name, path in files.items():
            data = bytearray(path.read_bytes())
            for image in fatbins:
                if Path(image.path).samefile(path):
                    span = slice(image.offset, image.offset + image.size)
                    data[span] = only_ptx(bytes(data[span]))
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
