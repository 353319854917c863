"""NVIDIA's real libraries, downloaded and unpacked into the test cache. Nothing is installed."""

import asyncio
import getpass
import shutil
import subprocess
from pathlib import Path

from tests.support.materials import cached, need

PACKAGES = ["libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1"]
# The Debian release that carries each driver branch in non-free.
RELEASES = {535: "bookworm", 550: "trixie"}
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _debian_mirror():
    """The address from which this machine's apt takes Debian, or None."""
    if not (shutil.which("apt-get") and Path(KEYRING).exists()):
        return None
    addresses = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    return next((address for address in addresses if address.endswith("/debian/")), None)


def debian_driver(branch):
    """The folder that holds libcuda, NVML and the JIT library of Debian's driver 535 or 550, under their sonames."""

    def download(folder):
        mirror = _debian_mirror()
        need(mirror, "Debian's apt, to download the real driver libraries")
        work = folder / "apt"
        (work / "lists/partial").mkdir(parents=True)
        (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {RELEASES[branch]} non-free\n")
        private = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": work,
            "APT::Sandbox::User": getpass.getuser(),
        }
        # The machine's own settings hold its proxy, but also hooks that would refresh its own caches.
        (work / "apt.conf").write_text("#clear APT::Update;\n")
        apt = ["apt-get", "-c", work / "apt.conf", *(f"-o{name}={value}" for name, value in private.items())]
        _output(*apt, "update", "--error-on=any")
        _output(*apt, "download", *PACKAGES, cwd=work)
        for package in work.glob("*.deb"):
            _output("dpkg-deb", "--extract", package, work / "files")
        for library in work.glob(f"files/usr/lib/*/nvidia/current/lib*.so.{branch}.*"):
            library.rename(folder / library.name)
            (folder / f"{library.name.split('.')[0]}.so.1").symlink_to(library.name)
        assert len(list(folder.glob("*.so.1"))) == len(PACKAGES)
        shutil.rmtree(work)

    return cached(f"debian-driver-{branch}", download)


def toolkit_stub():
    """The CUDA toolkit's stub libcuda.so, from conda-forge."""

    async def install(folder):
        import rattler

        records = await rattler.solve(["conda-forge"], ["cuda-driver-dev_linux-64"], platforms=["linux-64", "noarch"])
        wanted = [record for record in records if record.name.normalized == "cuda-driver-dev_linux-64"]
        await rattler.install(wanted, folder, show_progress=False)

    folder = cached("toolkit-stub", lambda folder: asyncio.run(install(folder)))
    return next(folder.rglob("stubs/libcuda.so"))
