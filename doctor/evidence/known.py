"""Evidence: what is known of a machine and of an engine's run on it, and where each fact came from.

A probe of a process, a look at an installed app and a log all fill these records, and the rules read nothing else.
None means unknown.
"""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from doctor.evidence.signs import Sighting, Suspect
from doctor.evidence.snapshot import Snapshot
from doctor.evidence.source import Source
from feed.hardware.device import Device, Vendor, Version

T = TypeVar("T")

App = Literal["ollama", "llama.cpp", "koboldcpp", "lm-studio", "llama-cpp-python", "pytorch", "vllm", "ds4"]
Option = Literal[
    "cache-in-ram",
    "quantised-cache",
    "speculation",
    "quantised-weights",
    "flash-attention",
    "float16",
    "several-gpus",
    "eager",
]
Flaw = Literal["garbage", "loop", "template", "channels"]
Witness = Literal["installer", "plan", "flags"]
Stage = Literal["linking", "fetching", "reading", "compiling"]
GPUS_PACE = 50  # tokens a second


class Fact(Struct, Generic[T], frozen=True):
    value: T
    source: Source


class Layers(Struct, frozen=True):
    on_gpu: int
    total: int


class Pace(Struct, frozen=True):
    version: str
    """Or `before` or `after`, where a report names none."""
    speed: float
    """Tokens a second."""
    sources: tuple[Source, ...]


class Slowdown(Struct, frozen=True):
    old: Pace
    new: Pace

    @property
    def share(self) -> float:
        """What is left of the speed."""
        return self.new.speed / self.old.speed


class Run(Struct, frozen=True, kw_only=True):
    """One engine, and the model that it holds or tried to load. Sizes are bytes."""

    app: App | None = None
    app_shown: Fact[App] | None = None
    """By a line of its log."""
    app_names: frozenset[str] = frozenset()
    """That app, and any other that the same line names, such as one that embeds it."""
    engine: str | None = None
    """The name that advisories know it by, which tells the forks of llama.cpp apart."""
    version: Fact[str] | None = None
    installed_version: Fact[str] | None = None
    """That of the program on disk, where a server may still run an earlier one."""
    replaced: Fact[str] | None = None
    """A file of it that was installed after it started, where the versions are not known."""
    commands: tuple[Fact[tuple[str, ...]], ...] = ()
    """Each is a program and its arguments. A log may show several."""

    # The build. Back ends are `cuda`, `hip`, `vulkan`, `metal`, `sycl` and `opencl`; the CPU's is not listed.
    backends_built: Fact[frozenset[str]] | None = None
    backends_loaded: Fact[frozenset[str]] | None = None
    backends_named: Fact[frozenset[str]] | None = None
    """By a command or a report's form, which does not show that they loaded."""
    backends_failed: tuple[Fact[str], ...] = ()
    """The files of those that would not load. The source says why, if that is known."""
    archs: Fact[tuple[str, ...]] | None = None
    cuda: Fact[Version] | None = None
    """The CUDA runtime that it was built for."""
    torch: Fact[str] | None = None
    cpu_features: Fact[frozenset[str]] | None = None
    """The vector instructions that its CPU code uses, as /proc/cpuinfo spells them."""

    # What it was asked for.
    layers_asked: Fact[int] | None = None
    """By the user, and not by the app's own planner. Below 0 means all."""
    experts_on_cpu: Fact[bool] | None = None
    gpu_wanted: Fact[bool] | None = None
    """It was told to use a GPU or to list them, or it needs one."""
    model: Fact[str] | None = None
    """The name of its file."""
    failed_paths: tuple[Fact[str], ...] = ()
    """Those from which it could not load a model."""
    parameters: Fact[int] | None = None
    """By the model's name."""
    context: Fact[int] | None = None
    slots: Fact[int] | None = None
    threads: Fact[int] | None = None
    options: tuple[Fact[Option], ...] = ()
    """Those that are on, of the ones that often spoil or slow an answer."""

    # What it found, and where the model went.
    started: Fact[bool] | None = None
    timed: Fact[bool] | None = None
    """It printed its speed."""
    speed: Fact[float] | None = None
    """The last that it printed, in tokens a second."""
    flaw: Fact[Flaw] | None = None
    """In an answer."""
    stopped_at: Fact[Stage] | None = None
    """The step of its start at which its log ends."""
    gpu_listed: Fact[str] | None = None
    """The library that ollama's server names for a GPU that it has found, as it spells it."""
    runner_started: Fact[bool] | None = None
    loading: Fact[bool] | None = None
    """It began to read a model's file."""
    cpus: Fact[int] | None = None
    """Logical ones."""
    gpus_seen: Fact[int] | None = None
    gpus_seen_by: Witness | None = None
    """ollama's install script, its plan for a load, or llama.cpp's check of its flags: each may miss a GPU."""
    integrated: Fact[str] | None = None
    """A processor's own graphics, which it uses though the machine has a card."""
    vram: Fact[int] | None = None
    """Of all the GPUs that it uses."""
    vram_named: Fact[int] | None = None
    """By a person, beside the card's name."""
    vram_free: Fact[int] | None = None
    """As it would be without this run."""
    vram_taken: Fact[int] | None = None
    """By its weights, cache and working buffers, as it says itself."""
    refused: Fact[int] | None = None
    """The one allocation that the GPU had no room for."""
    holders: tuple[Fact[str], ...] = ()
    """The other programs that hold much of that memory, in words."""
    neighbours: tuple[Fact[str], ...] = ()
    """The other models that the same server keeps there."""
    tight: Fact[bool] | None = None
    """The engine found too little room for all layers, and its settings ask for them all the same."""
    layers: Fact[Layers] | None = None
    gpu_bytes: Fact[int] | None = None
    cpu_bytes: Fact[int] | None = None
    """The weights on each side."""
    model_bytes: Fact[int] | None = None
    """All of them. A mapped file may count whole as the CPU's, so this is better than their sum."""
    cpu_share: Fact[float] | None = None
    """From 0 to 1, where the app gives only that."""
    assigned: bool = False
    """That share is counted from the devices that the engine gave its layers, and is no plan."""
    estimated: bool = False
    """That share is worked out from the memory that the process holds, and is nearer a bound than a measure."""
    kv_bytes: Fact[int] | None = None
    context_that_fits: int | None = None
    """The longest with which the whole model would be on the GPU. 0 if none is short enough."""
    context_if_freed: int | None = None
    """The same with nothing else on the GPU. Neither is longer than `context`."""
    architecture: Fact[str] | None = None
    vocabulary: Fact[int] | None = None

    def option(self, name: Option) -> Fact[Option] | None:
        return next((fact for fact in self.options if fact.value == name), None)

    @property
    def has_backend(self) -> bool:
        """It is known to have loaded a back end for a GPU."""
        return bool(self.backends_loaded and self.backends_loaded.value)

    @property
    def lacks_backend(self) -> bool:
        """It is known to have loaded none."""
        return self.backends_loaded is not None and not self.backends_loaded.value

    @property
    def sees_no_gpu(self) -> bool:
        """It is known to have looked for a GPU, and found none."""
        return self.gpus_seen is not None and not self.gpus_seen.value

    @property
    def asks_for_layers(self) -> bool:
        """The user asked for some or all of them on the GPU."""
        return self.layers_asked is not None and self.layers_asked.value != 0

    @property
    def at_a_gpus_pace(self) -> bool:
        """Its last answer was written faster than most CPUs can. They do read a prompt that fast."""
        speed = self.speed
        return speed is not None and speed.value >= GPUS_PACE and "prompt" not in speed.source.text.lower()


class Crash(Struct, frozen=True):
    """The thread of a backtrace that faulted."""

    owner: Literal["jit", "driver", "engine"]
    frame: Source
    stack: tuple[Source, ...]


class Evidence(Struct, frozen=True, kw_only=True):
    machine: Snapshot
    probed: bool = True
    """What the snapshot lacks, the machine lacks. From a log it holds only what happened to be shown."""
    gpus: tuple[Fact[Device], ...] = ()
    """One of each kind. The arch is empty where only the maker is known."""
    gpu_count: int | None = None
    vram_at_most: Fact[int] | None = None
    """The most that a card of the first one's class is sold with."""
    toolkit: Fact[Version] | None = None
    run: Run = Run()
    signs: tuple[Sighting, ...] = ()
    """The messages that the program, the driver or the system printed."""
    suspects: tuple[Suspect, ...] = ()
    crash: Crash | None = None
    slowdown: Slowdown | None = None
    """Between two versions that the log compares."""
    finished: bool = False
    """The program came as far as serving or answering."""
    answered: bool = False
    """It answered a prompt."""
    last_alive: int = 0
    """The last line that shows a server to have started or answered."""
    models: frozenset[str] = frozenset()
    """The names of those that it tried to load."""
    first_line: int = 0
    """Where this run starts, in a log that holds earlier ones."""
    sources: dict[str, Source] = {}
    """For a machine that was not probed, what shows each fact: by `driver`, `cuda`, `smi`, `no-smi`, `foreign-smi`,
    `wsl`, `container`, `jetson`, `vm`, `intel-mac`, `rocm`, `rocm-listed`, `rocm-serves`, `sycl`, `suspend`,
    `in-use`, `bitsandbytes`, a variable's name or a library's path."""

    @property
    def system(self) -> str:
        """`linux`, `windows` or `macos`; `unknown` where a log does not show it."""
        return self.machine.host.platform.partition("-")[0]

    @property
    def radeons(self) -> list[Fact[Device]]:
        """AMD's GPUs whose chip is known."""
        return [gpu for gpu in self.gpus if gpu.value.arch.startswith("gfx")]

    @property
    def vendor(self) -> Vendor | None:
        """Whose GPU matters most here. Intel's and AMD's are often only the graphics beside another's card."""
        present = {gpu.value.vendor for gpu in self.gpus}
        order: tuple[Vendor, ...] = ("nvidia", "amd", "apple", "intel")
        return next((vendor for vendor in order if vendor in present), None)

    def shown(self, *names: str) -> tuple[Source, ...]:
        return tuple(self.sources[name] for name in names if name in self.sources)
