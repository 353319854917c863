"""llama.cpp's `llama-server`, and the forks that keep its flags."""

import itertools
import re
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from engine.adapters import llama_flags, llama_router
from engine.adapters.base import Adapter, Command, GpuUse, Launch, Sizing
from engine.adapters.usage import flags_in, is_switch
from engine.models.memory.job import Build
from engine.models.memory.settings import Settings
from engine.models.model import Model
from feed.backends.registry import BACKENDS
from feed.catalog.engines import LLAMA_CPP

HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""A new conversation waits while the last is copied into fresh RAM. In pages of 4 kB, that is mostly page faults."""
_NO_GATHERING = {"LLAMA_KV_ROWS_DISABLE": "1"}
"""Slots that share a cache each gather their own cells, with a slower kernel. In a long cache that can pay."""
_SHORT_CACHE = 16384

_OFFLOADED = re.compile(r"offloaded (\d+)/\d+ layers to GPU")
_WEIGHT_BUFFER = re.compile(r"(\S+)(?: model)? buffer size =")
_OUT_OF_VRAM = re.compile(
    r"(?:cuda|hip)Malloc failed: out of memory|(?:CUDA|ROCm) error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|ErrorOutOfDeviceMemory|(?:failed|unable) to allocate (?:CUDA|ROCm|Vulkan|MTL|Metal)\d* buffer"
)
_PROJECTED = re.compile(r"projected to use (\d+) MiB of (device|host) memory vs\. (\d+) MiB")
_PROJECTED_EACH = re.compile(r": +\d+ total, +(\d+) used, +(-?\d+) free vs\. target")
_PROJECTED_HOST = re.compile(r"\| +- Host +\| +(\d+) =")
_PAST_SIZING = re.compile(r"fitting params to free memory took|failed to fit params|listening on")
_PLACING = ("gpu_layers", "cpu_expert_layers", "cpu_dense_layers", "expert_cache_mib", "tensor_split")
_MIB = 1 << 20
_NUMBERED_BUT_NOT_LEAN = range(1000, 10000)
"""A build with no number calls itself 0 or 1."""


class LlamaCpp(Adapter):
    engine = LLAMA_CPP
    ready_path = "/health"
    checks_api_key = True
    gives_embeddings = True

    def refusal(self, model: Model, version: str = "") -> str | None:
        return "its vision encoder is packed into it, which only ollama reads" if model.shape.holds_vision else None

    def build(self, version: str, usage: str | None = None) -> Build:
        if usage is not None:
            # No flag came with the smaller buffers. This one came after them.
            return Build(takes=llama_flags.settings_known(usage), lean="--load-mode" in flags_in(usage))
        number = re.fullmatch(r"b?([0-9]{1,9})", version)
        if number and int(number[1]) in _NUMBERED_BUT_NOT_LEAN:
            return Build(takes=Build().takes - {"shared_context"}, lean=False)
        return Build()

    def command(self, launch: Launch) -> Command:
        launches = launch.each()
        alone = [self._command_alone(each) for each in launches]
        command = llama_router.command(launches, alone) if launch.beside else alone[0]
        if all(map(self._loses_by_gathering, launches)):
            return replace(command, env=_NO_GATHERING | command.env)
        return command

    def _loses_by_gathering(self, launch: Launch) -> bool:
        """Whoever chooses the slots expects a busy server, and gets the engine's own way."""
        if launch.backend != "cuda" or not launch.settings.shared_context or self.parse(launch.flags).slots:
            return False
        # With MLA, one slot answers up to 1.7 times as fast as four that gather.
        return launch.latent or 0 < (launch.settings.context or 0) <= _SHORT_CACHE

    def _command_alone(self, launch: Launch) -> Command:
        usage, known, endpoint = launch.usage, flags_in(launch.usage), launch.endpoint
        theirs = self.parse(launch.flags)
        ours = launch.settings.without(theirs)
        # Its own fit would leave the plan as it is, so it is spared the time, unless the user's flags ask for it.
        fit = "off"
        if _asks_for_fit(theirs):
            ours, fit = replace(ours, **dict.fromkeys(_PLACING)), "on"
        arguments = ["-m", str(launch.model), "--host", endpoint.host, "--port", str(endpoint.port)]
        arguments += self.render(ours, usage)
        valued = {"--alias": launch.model_name, "--fit": fit, "--device": _devices(launch), **_verbosity(usage)}
        for flag, value in valued.items():
            if value and flag in known:
                arguments += llama_flags.spelled(flag, value, usage)
        switches = ["--jinja", "--embeddings"] if launch.embeds else ["--jinja"]
        if sys.platform != "win32":
            # Older builds always bind so. With it, each can follow the other on a port at once.
            switches.append("--reuse-port")
        arguments += [flag for flag in switches if flag in known]

        # LLAMA_ARG_* variables stand for flags, and would change the run behind the plan's back.
        env = {name: value for name, value in launch.env.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))}
        if sys.platform == "linux":
            # Of two values for one tunable the last counts, so the user's stays.
            env["GLIBC_TUNABLES"] = ":".join(filter(None, (HUGE_PAGES, env.get("GLIBC_TUNABLES"))))
        if endpoint.api_key and "LLAMA_API_KEY" in launch.usage:
            env["LLAMA_API_KEY"] = endpoint.api_key  # Unlike a flag, other users cannot read it.
        elif endpoint.api_key:
            arguments += ["--api-key", endpoint.api_key]
        return Command([*arguments, *launch.flags], env)

    def routes(self, usage: str) -> bool:
        return llama_router.FLAG in flags_in(usage)

    def endpoint_flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        return llama_router.endpoint_flags(flags)

    def load(self, launch: Launch) -> None:
        if launch.beside:
            llama_router.load(launch)

    def render(self, settings: Settings, usage: str | None = None) -> list[str]:
        return llama_flags.render(settings, usage)

    def parse(self, flags: Sequence[str]) -> Settings:
        return llama_flags.parse(flags)

    def sizes_itself(self, usage: str) -> bool:
        return "--fit-target" in flags_in(usage) and not is_switch(usage, "--fit")

    def sizing_command(self, launch: Launch) -> Command | None:
        """The server's own fit. `llama-fit-params` would count logits for a whole batch, as the server does not."""
        if not self.sizes_itself(launch.usage) or _asks_for_fit(self.parse(launch.flags)):
            return None
        command = self.command(launch)
        last = {"--fit": "on", **_verbosity(launch.usage)}
        return replace(command, arguments=[*command.arguments, *itertools.chain(*last.items())])

    def read_sizing(self, log: str) -> Sizing | None:
        if unknown := re.search("unknown model architecture: '(.*?)'", log):
            return Sizing(unknown_architecture=unknown[1])
        if not (total := _PROJECTED.search(log)):
            return Sizing() if _PAST_SIZING.search(log) else None
        if total[2] == "host":
            return Sizing(ram=int(total[1]) * _MIB)
        before = log[: total.start()]
        each = [(int(used), int(used) + int(left)) for used, left in _PROJECTED_EACH.findall(before)]
        each = each or [(int(total[1]), int(total[3]))]
        host = _PROJECTED_HOST.search(before)
        return Sizing(
            vram=tuple(used * _MIB for used, _ in each),
            free=tuple(free * _MIB for _, free in each),
            ram=int(host[1]) * _MIB if host else 0,
        )

    def ran_out_of_vram(self, log: str) -> bool:
        return bool(_OUT_OF_VRAM.search(log))

    def uses_projector(self, model: Model, version: str) -> bool:
        return True

    def gave_up(self, log: str) -> bool:
        """A router's child can hang as it exits, and is then listed as loading for good."""
        return "exiting due to model loading error" in log

    def refuses_projector(self, log: str) -> bool:
        return "failed to load multimodal model" in log

    def gpu_use(self, launch: Launch, log: str) -> GpuUse:
        if launch.beside:
            log = llama_router.own_log(launch, log)
        offloads = list(_OFFLOADED.finditer(log))
        if not any(int(offload[1]) for offload in offloads):
            return GpuUse(False, offloads[-1][0] if offloads else "its log reports no layers offloaded to a GPU")
        # A build may count layers as offloaded although it has no device to put them on. The buffers tell.
        buffers = [name for line in log.splitlines() if "load_tensors" in line for name in _WEIGHT_BUFFER.findall(line)]
        if buffers and all(name.startswith(("CPU", "AMX", "BLAS")) or name.endswith("_Host") for name in buffers):
            return GpuUse(False, f"its weights lie in these buffers only: {', '.join(buffers)}")
        return GpuUse(True, max(offloads, key=lambda offload: int(offload[1]))[0])

    def asks_for_cpu(self, flags: Sequence[str]) -> bool:
        no_device = {("-dev", "none"), ("--device", "none")}.intersection(itertools.pairwise(flags))
        return bool(no_device) or self.parse(flags).gpu_layers == 0

    def refuses_gpu(self, log: str) -> bool:
        return "invalid device: " in log


def _asks_for_fit(theirs: Settings) -> bool:
    switched_on = {("--fit", "on"), ("-fit", "on")}.intersection(itertools.pairwise(theirs.extra))
    return theirs.gpu_layers == -1 or bool(switched_on or {"--fit-target", "-fitt"}.intersection(theirs.extra))


def _verbosity(usage: str) -> dict[str, str]:
    """Since the log gained a trace level, only that level says where the layers went.

    The first such builds still call it "debug" in their usage, and are known by a flag that came with it.
    """
    return {"--verbosity": "4"} if "4: trace" in usage or "--no-log-prefix" in flags_in(usage) else {}


def _devices(launch: Launch) -> str | None:
    """With the devices named, a build that cannot reach them stops instead of serving from the CPU."""
    if launch.backend == "cpu":
        return "none"
    prefix = BACKENDS[launch.backend].ggml_name
    return prefix and ",".join(launch.device_names or (f"{prefix}{index}" for index in range(launch.gpu_count)))
