"""The memory plan through the flow: estimated, held against the engine's own sizing, and lowered if a load fails."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from doctor.flow.events import Fitted, Passed, Started, View, note, progress
from doctor.flow.machine import Machine
from engine.adapters.base import Adapter, Launch, Sizing
from engine.adapters.endpoint import LOOPBACK, Endpoint, spare_port
from engine.adapters.registry import adapter_named
from engine.models import fetch
from engine.models.hub.outline import outline
from engine.models.memory.companions import companions_of
from engine.models.memory.job import Build, Job
from engine.models.memory.plan import MemoryPlan, plan_job, require_context
from engine.models.memory.settings import Settings
from engine.models.model import Model
from engine.serving import sizing
from engine.serving.process import EngineStopped
from engine.serving.runtime import Runtime, Server
from feed.base.failures import Failure
from feed.base.findings import Finding, Fix, errors
from feed.base.progress import Progress
from feed.base.text import size
from feed.match.selection import Candidate
from feed.match.vectors import missing_vectors

_STEPS_DOWN = 3


class Wish(Struct, frozen=True):
    """How the user wants a model run. The flags win over the settings, and both over the planner."""

    settings: Settings = Settings()
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, context: int | None, flags: tuple[str, ...] = ()) -> "Wish":
        if context is not None:
            require_context(context)
        return cls(Settings(context=context), flags)

    def wanted(self, adapter: Adapter) -> Settings:
        wanted = self.settings.merged(adapter.parse(self.flags))
        return replace(wanted, gpu_layers=0) if adapter.asks_for_cpu(self.flags) else wanted


def memory_for(candidate: Candidate, model: Model, machine: Machine, wish: Wish) -> MemoryPlan:
    """The estimate, which needs no engine."""
    adapter = adapter_named(candidate.offer.package.engine)
    return plan_job(*_job(adapter, None, candidate, model, machine, wish))


def build_of(adapter: Adapter, candidate: Candidate, machine: Machine, usage: str | None = None) -> Build:
    """What the planner must know of the candidate's build, on this CPU."""
    package = candidate.offer.package
    vectorised = missing_vectors(package.needs, machine.target) is None
    return replace(adapter.build(package.version, usage), vectorised=vectorised)


def planned_flags(adapter: Adapter, memory: MemoryPlan, usage: str | None = None) -> tuple[str, ...]:
    """For showing: how the engine is told a plan, without the flags that the plan does not go by."""
    return tuple(adapter.render(replace(memory.settings, extra=()), usage))


def size_before_download(
    runtime: Runtime, candidate: Candidate, model: Model, machine: Machine, wish: Wish, view: View
) -> None:
    """Have the engine size the model from its headers. One that it cannot load or hold is then never fetched."""
    if model.path or model.convert or not model.files or not fetch.missing_bytes(model):
        return
    tick = progress(view, "prove")
    with tempfile.TemporaryDirectory(prefix="engine-doctor-", ignore_cleanup_errors=True) as scratch:
        usage = runtime.usage(Path(scratch) / "usage.log", tick)
        if not runtime.adapter.sizes_itself(usage):
            return
        job, wanted = _job(runtime.adapter, usage, candidate, model, machine, wish)
        with outline(model, tick) as path:
            if path is None:
                return
            job, memory = _corrected(runtime, usage, job, wanted, path, wish.flags, tick)
    if errors(memory.findings):
        raise Failure.of(*memory.findings)
    if job.correction.vram or job.correction.ram:
        view.show(Passed("prove", f"The engine sized {model.title} from its header: {memory.summary}"))
    view.show(Fitted(memory, planned_flags(runtime.adapter, memory, usage)))


def sized(
    runtime: Runtime, usage: str, candidate: Candidate, model: Model, machine: Machine, wish: Wish, view: View
) -> MemoryPlan:
    """The plan for a local `model`, held against the engine's own sizing."""
    job, wanted = _job(runtime.adapter, usage, candidate, model, machine, wish)
    _, memory = _corrected(runtime, usage, job, wanted, Path(str(model.path)), wish.flags, progress(view, "start"))
    if errors(memory.findings):
        raise Failure.of(*memory.findings)
    return memory


@contextlib.contextmanager
def loaded(
    runtime: Runtime,
    candidate: Candidate,
    model: Model,
    machine: Machine,
    wish: Wish,
    view: View,
    *,
    name: str,
    endpoint: Endpoint,
    data: Path,
    log: Path,
    before_start: Callable[[Launch], None] = lambda _: None,
    beside: tuple[Launch, ...] = (),
) -> Iterator[Server]:
    """The server, with a local `model` loaded by the best plan that really fits. That is `server.launch.plan`."""
    tick, path, adapter = progress(view, "start"), Path(str(model.path)), runtime.adapter
    usage = runtime.usage(log, tick)
    job, wanted = _job(adapter, usage, candidate, model, machine, wish)
    job, memory = _corrected(runtime, usage, job, wanted, path, wish.flags, tick)
    if errors(memory.findings):
        raise Failure.of(*memory.findings)
    with contextlib.ExitStack() as lifetime:
        for steps_left in reversed(range(_STEPS_DOWN + 1)):
            view.show(Fitted(memory, planned_flags(adapter, memory, usage)))
            view.show(Started("start", f"Starting {runtime.label}: {memory.summary}"))
            launch = runtime.launch(usage, path, name, memory, endpoint, data, wish.flags)
            launch = replace(launch_of(model, launch), beside=beside)
            if steps_left == _STEPS_DOWN:
                before_start(launch)
            try:
                server = lifetime.enter_context(runtime.serving(launch, log, tick))
                break
            except EngineStopped as stop:
                ran_out = steps_left and launch.backend != "cpu" and adapter.ran_out_of_vram(stop.log)
                if not (ran_out and (lower := sizing.stepped_down(job, wanted, memory))):
                    raise
                note(view, _stepped_down(memory, lower[1]))
                job, memory = lower
        yield server


def launch_of(model: Model, launch: Launch) -> Launch:
    """With what the engine must know of the model besides its path."""
    shape, manifest = model.shape, Path(model.manifest) if model.manifest else None
    return replace(launch, embeds=shape.embeds, latent=bool(shape.latent_per_token), manifest=manifest)


def _job(
    adapter: Adapter, usage: str | None, candidate: Candidate, model: Model, machine: Machine, wish: Wish
) -> tuple[Job, Settings]:
    wanted = wish.wanted(adapter)
    build = build_of(adapter, candidate, machine, usage)
    companions = companions_of(wanted)
    companions = replace(companions, projector=companions.projector or model.projector_size)
    return Job(model, machine.target_for(candidate), build, companions), wanted


def _corrected(
    runtime: Runtime, usage: str, job: Job, wanted: Settings, path: Path, flags: tuple[str, ...], tick: Progress
) -> tuple[Job, MemoryPlan]:
    with tempfile.TemporaryDirectory(prefix="engine-doctor-", ignore_cleanup_errors=True) as scratch:
        ask = functools.partial(_ask, runtime, usage, job.model, path, flags, Path(scratch), tick)
        return sizing.corrected(job, wanted, ask)


def _ask(
    runtime: Runtime,
    usage: str,
    model: Model,
    path: Path,
    flags: tuple[str, ...],
    scratch: Path,
    tick: Progress,
    memory: MemoryPlan,
) -> Sizing | None:
    launch = runtime.launch(usage, path, "sizing", memory, Endpoint(LOOPBACK, spare_port()), scratch, flags)
    told = sizing.ask_engine(runtime, launch_of(model, launch), scratch / "sizing.log", tick)
    if told and told.unknown_architecture == model.shape.architecture:
        reason = f"it does not know the model architecture {model.shape.architecture}"
        raise Failure(
            "model.unsupported", f"{runtime.label} cannot load {model.title}: {reason}.", runtime.adapter.refusal_advice
        )
    return told


def _stepped_down(failed: MemoryPlan, lower: MemoryPlan) -> Finding:
    summary = (
        f"The GPU ran out of memory at a planned {size(failed.vram)}. "
        f"Stepping down: {lower.summary}; context {lower.context:,}."
    )
    return Finding(
        "memory.vram", "warning", summary, fix=Fix("Close other programs that use the GPU, and start again.")
    )
