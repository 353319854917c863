"""What the tool needs to know about an engine: how to start it, when it is ready, and whether it uses the GPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from engine.adapters.endpoint import Endpoint
from engine.models.memory.job import Build
from engine.models.memory.plan import MemoryPlan
from engine.models.memory.settings import Settings
from engine.models.model import Model
from feed.base.findings import Finding
from feed.catalog.engines import Engine
from feed.catalog.packages import Backend


class Launch(Struct, frozen=True, kw_only=True):
    """One start of an engine."""

    program: Path
    usage: str
    """What the program prints for `--help`, which tells the flags that this version knows."""
    env: dict[str, str]
    backend: Backend
    """`cpu` also for a GPU build that is to stay off the GPU."""
    gpu_count: int
    device_names: tuple[str, ...] = ()
    """The engine's own name for each GPU, in the plan's order. Empty where it numbers them in that order."""
    model: Path
    manifest: Path | None = None
    """For a model of ollama's, where its template, system prompt and parameters are listed."""
    model_name: str
    plan: MemoryPlan
    endpoint: Endpoint
    data: Path
    """A folder for whatever the engine writes."""
    flags: tuple[str, ...] = ()
    """The user's own, which come last and so win."""
    embeds: bool = False
    """The model gives embeddings instead of chat."""
    latent: bool = False
    """The model's attention is MLA."""
    beside: tuple["Launch", ...] = ()
    """The other models at the same endpoint, behind the engine's own router or scheduler."""

    def each(self) -> tuple["Launch", ...]:
        """One for every model, each with the others beside it. This one comes last."""
        alone = [*self.beside, replace(self, beside=())]
        return tuple(replace(one, beside=tuple(other for other in alone if other is not one)) for one in alone)

    @property
    def settings(self) -> Settings:
        return self.plan.settings


class Command(Struct, frozen=True):
    arguments: list[str]
    env: dict[str, str]
    cwd: Path | None = None
    program: Path | None = None
    """What to start instead of the engine, where a separate server starts that."""


class GpuUse(Struct, frozen=True):
    in_use: bool
    evidence: str


class Demand(Struct, frozen=True, kw_only=True):
    """What a request needs of an engine."""

    flags: tuple[str, ...] = ()
    api_key: bool = False
    model: Model | None = None


class Sizing(Struct, frozen=True, kw_only=True):
    """What an engine says that it would allocate, in bytes. Tuples go by GPU. All is empty if it could not tell."""

    vram: tuple[int, ...] = ()
    free: tuple[int, ...] = ()
    ram: int = 0
    unknown_architecture: str | None = None


class Adapter(ABC):
    engine: ClassVar[Engine]
    ready_path: ClassVar[str]
    """Answers 200 once the server takes requests."""
    checks_api_key: ClassVar[bool] = False
    loads_any_gguf: ClassVar[bool] = True
    """False for an engine written for one model, which cannot be proven on the tiny one."""
    refusal_advice: ClassVar[str] = "Choose another --model, or another --engine."
    takes_flags: ClassVar[bool] = True
    gives_embeddings: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.engine.name

    @abstractmethod
    def command(self, launch: Launch) -> Command: ...

    @abstractmethod
    def gpu_use(self, launch: Launch, log: str) -> GpuUse:
        """Whether the model that is now loaded really lies on the GPU."""

    def refusal(self, model: Model, version: str = "") -> str | None:
        """Why this version of the engine cannot load `model`. One that is not known is taken for current."""
        return None

    def advice_for(self, model: Model) -> str:
        """What to do about a model that it cannot load."""
        return self.refusal_advice

    def cannot_serve(self, demand: Demand, version: str = "") -> str | None:
        """Why a request needs another engine than this."""
        if demand.flags and not self.takes_flags:
            return f"{self.name} takes no flags after `--`"
        if demand.api_key and not self.checks_api_key:
            return f"{self.name} cannot check an API key"
        if demand.model and demand.model.shape.embeds and not self.gives_embeddings:
            return f"{self.name} is not set up to give embeddings"
        return self.refusal(demand.model, version) if demand.model else None

    def build(self, version: str, usage: str | None = None) -> Build:
        """What the planner must know of a build: by its version, and better by its `--help` once it is here."""
        return Build(takes=frozenset({"context"}), lean=False)

    def own_disk(self, model: Model, version: str) -> int:
        """The bytes that it writes into its data folder in order to load `model`."""
        return 0

    def uses_projector(self, model: Model, version: str) -> bool:
        """Whether this version would be given the model's own projector, which is otherwise not fetched."""
        return False

    def vet(self, usage: str, plan: MemoryPlan | None) -> None:
        """Fail if a build's `--help` shows that it cannot serve, or not by `plan`. No model is fetched before this."""
        return

    def next_step(self, program: Path) -> Finding | None:
        """What to do with an engine that was installed without a model, where `setup` cannot fetch one for it."""
        return None

    def render(self, settings: Settings, usage: str | None = None) -> list[str]:
        """The flags for `settings`, as the build with this `usage` spells them, or else as current ones do."""
        return list(settings.extra)

    def parse(self, flags: Sequence[str]) -> Settings:
        """What `flags` choose. Those that it does not know are kept in `extra`."""
        return Settings(extra=tuple(flags))

    def sizes_itself(self, usage: str) -> bool:
        """Whether the build can say what it would allocate for a model, without loading it."""
        return False

    def sizing_command(self, launch: Launch) -> Command | None:
        """How to have it say so."""
        return None

    def read_sizing(self, log: str) -> Sizing | None:
        """What the log of `sizing_command` says. None while there is more to come."""
        return None

    def ran_out_of_vram(self, log: str) -> bool:
        return False

    def gave_up(self, log: str) -> bool:
        """Whether a load has failed, though the engine still runs and may never say so when asked."""
        return False

    def refuses_projector(self, log: str) -> bool:
        """Whether an engine that stopped did so because it could not load a projector."""
        return False

    def routes(self, usage: str) -> bool:
        """Whether the build can serve several models at one endpoint."""
        return False

    def endpoint_flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        """Those of one model's `flags` that are about the endpoint, and so hold for the other models too."""
        return ()

    def load(self, launch: Launch) -> None:
        """For a server that is ready before it has a model. It is called for each model in turn."""
        return

    def asks_for_cpu(self, flags: Sequence[str]) -> bool:
        return False

    def refuses_gpu(self, log: str) -> bool:
        """Whether an engine that stopped did so because it could not see the GPU that it was told to use."""
        return False

    def complete(self, launch: Launch, prompt: str, tokens: int) -> str:
        """The greedy continuation of `prompt`, with no chat template."""
        request = {"model": launch.model_name, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "seed": 1}
        return str(launch.endpoint.call("/v1/completions", request)["choices"][0]["text"])
