"""A Windows machine in wine: Windows' own Python, the wheel in a virtual environment, and stand-in DLLs."""

import asyncio
import contextlib
import hashlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tests.anywhere.tools import uv
from tests.support.binaries import fatbin
from tests.support.cli import Result, Running
from tests.support.lab import driver as lab
from tests.support.lab.description import describe
from tests.support.materials import FIXTURES, ROOT, cached, need
from tests.support.stand_in_engine import stand_in_package

GCC = "x86_64-w64-mingw32-gcc"
SOURCES = FIXTURES / "windows"
DLLS = {"cuda": "nvcuda.dll", "nvml": "nvml.dll", "jit": "nvptxJitCompiler64.dll"}
WINE_SETTINGS = {
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",
    # No offer to download Mono or Gecko, no menu entries, no debugger; and Microsoft's C runtime, as wine's own lacks
    # functions that numpy calls.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b",
}


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def windows_python():
    """conda-forge's Python 3.11 with our dependencies' Windows wheels. Newer Pythons crash wine 8's WMI."""

    async def install(folder):
        import rattler

        records = await rattler.solve(["conda-forge"], ["python=3.11"], platforms=["win-64", "noarch"])
        await rattler.install(records, folder, platform=rattler.Subdir("win-64"), show_progress=False)

    def build(folder):
        asyncio.run(install(folder))
        platform = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11", "--only-binary", ":all:"]
        uv("pip", "install", "--python", sys.executable, *platform, "--target", folder / "Lib/site-packages", *wanted)

    wanted = [*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], "pip"]
    return cached(f"windows-python-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}", build) / "python.exe"


def mingw(output, *arguments):
    output.parent.mkdir(parents=True, exist_ok=True)
    kind = ["-shared"] if output.suffix == ".dll" else []
    subprocess.run([GCC, *kind, "-O1", "-Wall", "-static-libgcc", "-s", "-o", output, *arguments], check=True)
    return output


class _Running(Running):
    @property
    def result(self):
        """On Windows, Python writes to a pipe in the system's code page."""
        return Result(self.process.poll(), self.out.read_text("cp1252"), self.err.read_text("cp1252"))


def _copy(process, out, err):
    """Python in wine cannot write to a file that Linux opened, and wine's services keep a pipe open for ever."""
    with process.stdout, process.stderr, out, err:
        pipes = {process.stdout: out, process.stderr: err}
        while pipes:
            ended = process.poll() is not None
            ready = select.select(pipes, [], [], 0.05)[0]
            if ended and not ready:
                return
            for pipe in ready:
                if not pipes[pipe].write(os.read(pipe.fileno(), 1 << 16)):
                    del pipes[pipe]


@dataclass
class Windows:
    folder: Path
    python: Path

    @property
    def env(self):
        home = windows_path(os.environ.get("DOCTOR_HOME", self.folder))
        return {**WINE_SETTINGS, "WINEPREFIX": str(self.folder / "prefix"), "DOCTOR_HOME": home}

    @property
    def system32(self):
        return self.folder / "prefix/drive_c/windows/system32"

    @property
    def scripts(self):
        return self.folder / "venv/Scripts"

    @contextlib.contextmanager
    def started(self, *command, env=None):
        scratch = tempfile.mkdtemp(dir=self.folder)
        process = subprocess.Popen(
            ["wine", *(windows_path(word) if isinstance(word, Path) else str(word) for word in command)],
            cwd=self.folder,
            env={**os.environ, **self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        running = _Running(process, Path(scratch, "out"), Path(scratch, "err"))
        copier = threading.Thread(target=_copy, args=(process, running.out.open("wb", 0), running.err.open("wb", 0)))
        copier.start()
        try:
            yield running
        finally:
            process.kill()
            process.wait()
            copier.join()

    def run(self, *command, env=None):
        with self.started(*command, env=env) as running:
            running.process.wait(240)
        result = running.result
        assert "[tool.bug]" not in result.err, result.err
        return result

    def must(self, *command):
        result = self.run(*command)
        assert result.code == 0, result
        return result.out

    def doctor(self, *arguments, env=None):
        return self.run(self.scripts / "doctor.exe", *arguments, env=env)

    def install_driver(self, gpus=("sm_89",), **driver):
        """Replace the stand-in driver. The arguments are those of `lab.stand_in_driver`; without GPUs there is none."""
        machine = describe({"gpus": list(gpus), "driver": driver})
        settings = lab.driver_settings(machine.driver.version, machine.driver, machine.gpus, self.folder / "jit-cache")
        text = "".join(
            f"{key}={int(value) if isinstance(value, bool) else value}\0"
            for key, value in (settings | lab.fault_settings(machine.driver.faults)).items()
        )
        for part, name in DLLS.items():
            (self.system32 / name).unlink(missing_ok=True)
            if gpus and part in machine.driver.parts:
                image = bytearray((self.folder / "driver" / name).read_bytes())
                start = image.index(lab.MARKER)
                image[start : start + lab.ROOM] = text.encode().ljust(lab.ROOM, b"\0")
                (self.system32 / name).write_bytes(image)

    def engine_zip(self, scratch, version, archs, *, without_dll=False, **behaviour):
        """A stand-in llama.cpp release, whose DLL is not beside its program. See `stand_in_package` for the rest."""
        folder = scratch / f"build-{version}"
        folder.mkdir()
        (folder / "code.fatbin").write_bytes(fatbin(archs))
        code = [f'-DFATBIN="{folder}/code.fatbin"'] if archs else []
        library = mingw(folder / f"lib/ggml-{'cuda' if archs else 'cpu'}.dll", SOURCES / "ggml.c", *code)
        program = mingw(
            folder / "bin/llama-server.exe", SOURCES / "llama-server.c", library, f'-DPYTHON=L"Z:{self.python}"'
        )
        for_linux = stand_in_package(scratch, version, archs, **behaviour)
        archive = scratch / f"llama-{version}-win.zip"
        with zipfile.ZipFile(archive, "w") as bundle, tarfile.open(for_linux) as script:
            for file in [program] if without_dll else [program, library]:
                bundle.write(file, file.relative_to(folder))
            bundle.writestr("bin/llama-server.py", script.extractfile("bin/llama-server").read())
        return archive


@contextlib.contextmanager
def booted(folder, wheel):
    need(all(map(shutil.which, ("wine", "wineserver", GCC))), "wine and mingw-w64")
    windows = Windows(folder, windows_python())
    (folder / "prefix").mkdir()
    server = subprocess.Popen(["wineserver", "--foreground", "--persistent"], env=os.environ | windows.env)
    try:
        windows.must("winecfg", "-v", "win10")
        if not (windows.system32 / "bcryptprimitives.dll").exists():
            mingw(windows.system32 / "bcryptprimitives.dll", SOURCES / "bcryptprimitives.c")
        for part, name in DLLS.items():
            ported = ["-Wno-attributes", "-D_GNU_SOURCE=", f"-I{SOURCES}", "-include", "dlfcn.h"]
            mingw(folder / "driver" / name, lab.SOURCES / f"{part}.c", *ported)
        windows.must(windows.python, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
        windows.must(windows.scripts / "python.exe", "-m", "pip", "install", "--no-index", wheel)
        yield windows
    finally:
        # On SIGINT the server ends every process of its own prefix, and then itself.
        server.send_signal(signal.SIGINT)
        server.wait(30)
        shutil.rmtree(folder / "prefix")
