"""What a file under fixtures/machines may say. Whatever it leaves out is healthy."""

from typing import Literal

import msgspec

from tests.support.materials import FIXTURES

MACHINES = FIXTURES / "machines"

# By call: a status to return, or "segv", "abort" or "hang".
Faults = dict[str, int | Literal["segv", "abort", "hang"]]
Part = Literal["cuda", "nvml", "jit"]


class Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Gpu(Table):
    card: str
    total_mib: int | None = None
    free_mib: int | None = None
    mode: Literal["default", "prohibited", "exclusive"] = "default"
    used_by: int = 0
    lost: bool = False
    mig: str = ""
    computes: Literal["right", "nothing", "one-bad-bit"] = "right"
    faults: Faults = {}


class Driver(Table):
    """The driver that is meant to be in use. On WSL it is the Windows one."""

    version: str = "580.178.04"
    build: str = ""  # WSL: the version of the Linux libraries inside the Windows driver
    kernel: str = ""  # the loaded module's version, where it differs
    on_disk: str = ""  # the installed module's version, where it differs
    built_for: str = ""  # the kernel that the installed module was built for, where that is not the running one
    old_stores: list[str] = []  # WSL: the builds of earlier drivers whose folders remain
    needs_glibc: str = ""  # a version that libcuda asks the C library for
    uvm: bool = True
    module: Literal["open", "proprietary", "nouveau", "nova_core", "vfio-pci", "none"] = "open"
    folder: str = ""
    unlisted: bool = False  # ldconfig is not told of the folder
    parts: list[Part] = msgspec.field(default_factory=lambda: ["cuda", "nvml", "jit"])
    peers: Literal["work", "none", "lose-data"] = "work"
    warm_cache: bool = False
    faults: Faults = {}


class Libraries(Table):
    """More libraries than the driver's own."""

    parts: list[Literal[Part, "jit-without-entry", "stub", "stub-as-driver"]]
    folder: str = ""  # by default, where the distribution keeps libraries
    version: str = "580.178.04"
    package: str = ""
    ldconfig: str = ""  # the file under /etc/ld.so.conf.d that lists the folder
    compat: bool = False  # from cuda-compat: may be newer than the kernel module, on a data-centre GPU
    trace: str = ""  # a file that gets the user id of each process that loads one of them
    faults: Faults = {}


class Amd(Table):
    gfx_target_version: int
    pci_id: int
    mib: int = 16384


class Process(Table):
    """A running program. With `unit` it is a systemd service, which need not be running."""

    env: dict[str, str] = {}
    user: str = "root"
    unit: str = ""
    running: bool = True
    env_file: dict[str, str] = {}


class Node(Table):
    mode: int
    group: int = 0


class Expect(Table):
    arguments: list[str] = []
    error: str = ""  # the first error, and the only one but for `also`; "a|b" where both ids are right
    also: list[str] = []
    notes: list[str] = []  # warnings and information that must be there
    may_fail: bool = False  # the notes may be errors
    quiet: bool = False  # no warning at all
    says: list[str] = []  # patterns, in the first error or else in the notes
    never: list[str] = []  # patterns, in any fix
    verified: bool | Literal["either"] = False
    shows: list[str] = []  # patterns, in the terminal view


class Machine(Table):
    about: str = ""
    distro: Literal["ubuntu", "debian", "fedora", "arch", "nixos"] = "ubuntu"
    host: Literal["native", "wsl2", "wsl1", "docker", "docker-desktop", "jetson"] = "native"
    user: str = "root"
    ram_gib: int = 64
    gpus: list[str | Gpu] = msgspec.field(default_factory=lambda: ["RTX 4090"])
    amd: list[Amd] = []
    nvswitch: bool = False
    secure_boot: bool = False
    driver: Driver = msgspec.field(default_factory=Driver)
    libraries: list[Libraries] = []
    env: dict[str, str] = {}
    files: dict[str, str] = {}
    links: dict[str, str] = {}
    remove: list[str] = []  # globs
    nodes: dict[str, Node] = {}  # by glob
    process: Process | None = None
    expect: Expect = msgspec.field(default_factory=Expect)

    def __post_init__(self):
        self.gpus = [Gpu(card=gpu) if isinstance(gpu, str) else gpu for gpu in self.gpus]

    @property
    def on_windows(self):
        return self.host in ("wsl2", "wsl1", "docker-desktop")


def describe(source):
    """A machine from the name of its file, or from a dict of the same shape."""
    if isinstance(source, Machine):
        return source
    if isinstance(source, str):
        return msgspec.toml.decode((MACHINES / f"{source}.toml").read_bytes(), type=Machine)
    return msgspec.convert(source, Machine)


def all_machines():
    return {path.stem: describe(path.stem) for path in sorted(MACHINES.glob("*.toml"))}
