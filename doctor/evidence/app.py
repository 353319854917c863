"""What is known of one app, from its process, its files or its log. Part of the snapshot. None means unknown."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from engine.driver.records import Bytes
from engine.models.memory.settings import Settings
from engine.models.model import Shape

Count = Annotated[int, Meta(ge=0, le=1 << 31)]


class Backend(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The code that a build holds for one kind of GPU."""

    name: str
    """`cuda`, `hip`, `vulkan`, `metal` or `sycl`."""
    path: str = ""
    loaded: bool | None = None
    missing: tuple[str, ...] = ()
    """The libraries that it links, and that the app's loader does not find."""
    found_in: str | None = None
    """A folder off the loader's path that holds those."""
    damaged: str | None = None
    """A file that the loader would stop at: this one, or a library of it."""
    glibc: str | None = None
    """What it needs, where the system has less."""
    archs: tuple[str, ...] = ()
    ptx_isa: dict[str, tuple[int, int]] = {}
    min_cuda: tuple[int, int] | None = None


class Build(Struct, frozen=True, kw_only=True, omit_defaults=True):
    backends: tuple[Backend, ...] | None = None
    """Empty for a build without GPU code."""
    cpu_features: tuple[str, ...] | None = None
    """The vector instructions of its CPU code, as /proc/cpuinfo spells them."""
    cpu_code: str = ""
    """The file that holds that code."""
    model_archs: tuple[str, ...] | None = None
    missing: tuple[str, ...] = ()
    """The libraries without which the program itself does not start."""
    glibc: str | None = None
    """What the program needs, where the system has less."""


class Load(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One model in an app's memory."""

    name: str = ""
    shape: Shape | None = None
    asked: Settings = Settings()
    """What its flags and variables choose."""
    spelled: dict[str, str] = {}
    """For each setting in `asked`, how the user gave it: `-ngl 3`, or `LLAMA_ARG_N_GPU_LAYERS=3`."""
    context: Count | None = None
    layers: Count | None = None
    gpu_layers: Count | None = None
    """Of `layers`, as the engine itself reports them."""
    size: Bytes | None = None
    on_gpu: Bytes | None = None
    """Of `size`, as the engine itself reports it."""
    mapped_layers: Bytes | None = None
    """How much of the file is still mapped beyond the embeddings. llama.cpp unmaps what it has copied to a GPU."""
    vram: Bytes | None = None
    """What the GPU's driver says that the process holds."""
    pid: int | None = None
    cpus: Count | None = None
    """How many threads its process can run at once."""


class App(Struct, frozen=True, kw_only=True, omit_defaults=True):
    engine: str
    """`llama.cpp`, `ollama`, `koboldcpp`, `lm-studio`, `llama-cpp-python`, `vllm`, `pytorch`, `ds4` or `strata`."""
    version: str | None = None
    program: str = ""
    """Its file. For a Python package, the interpreter of its environment."""
    pid: int | None = None
    helpers: tuple[int, ...] = ()
    """The processes that it started to do the work."""
    state: Literal["installed", "idle", "loading", "running"] = "running"
    unseen: str = ""
    """Why its process could not be looked into."""
    service: str | None = None
    user_unit: bool = False
    container: str | None = None
    env: dict[str, str] = {}
    """Only the variables that steer a GPU, the loader or the placement."""
    build: Build = Build()
    loads: Annotated[tuple[Load, ...], Meta(max_length=100)] = ()
    gpu_given: bool | None = None
    """Whether a GPU's device nodes exist inside its container."""
    gpu_open: bool | None = None
    libcuda: str | None = None
    vram: Bytes | None = None
    replaced: str | None = None
    """A file of it that was installed after it started."""
    wanted_arch: str | None = None
    """The architecture of a model that it is meant to load."""
    refused_arch: str | None = None
    """An architecture that its log calls unknown."""
    log_lines: tuple[str, ...] = ()
    """What its log says of back ends that did not load."""


class Holder(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A process that has a GPU open."""

    pid: int
    name: str = ""
    """Empty where the number is that of no process in sight, as when it comes from another pid namespace."""
    vram: Bytes | None = None
