"""A family's models on one machine, and which of them to recommend."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.models.catalog.families import known_families
from engine.models.gguf import names
from engine.models.hub.files import usual_first
from engine.models.memory.job import Build, Companions, Job
from engine.models.memory.plan import MemoryPlan, plan_job
from engine.models.memory.pools import usable_ram
from engine.models.memory.settings import Settings
from engine.models.model import Model
from feed.base.findings import Finding, errors
from feed.hardware.target import Target

QUICK = 15
"""Tokens a second: enough to read along with, and to sit out a model's reasoning."""
BEARABLE = 5
"""With experts on the CPU, a machine runs a far more capable model than its GPU holds, which is worth some waiting."""
MAX_CPU_DOWNLOAD = 6_000_000_000
"""For a CPU whose memory has not been measured."""
UNKNOWN_GPU_VRAM = 8_000_000_000
"""What a recommendation counts on from a GPU whose memory is unknown."""
_NOTHING_CHOSEN, _CURRENT = Settings(), Build()

Accept = Callable[[Model], bool]
NoRoom = Callable[[Model], Finding | None]
"""Why the disk cannot take a model."""


def any_disk(_: Model) -> None:
    """For a machine whose disk is not looked at."""


class Choice(Struct, frozen=True):
    model: Model
    plan: MemoryPlan
    recommended: bool

    @property
    def quick(self) -> bool:
        return _is_quick(self.plan)


def choices(
    family: str,
    target: Target,
    *,
    accept: Accept = lambda _: True,
    wanted: Settings = _NOTHING_CHOSEN,
    build: Build = _CURRENT,
    no_room: NoRoom = any_disk,
) -> tuple[Choice, ...]:
    """The models that `accept` allows, least capable first. Needs no network."""
    planned = [
        (model, _with_disk(_plan(model, target, wanted, build), no_room(model)))
        for model in known_families().named(family).models
        if accept(model)
    ]
    best = _best(planned, target) if planned else None
    return tuple(Choice(model, its_plan, model is best) for model, its_plan in planned)


def best_file(
    models: Sequence[Model],
    target: Target,
    wanted: Settings = _NOTHING_CHOSEN,
    build: Build = _CURRENT,
    no_room: NoRoom = any_disk,
) -> Model | None:
    """The best of one model's quantisations for this machine. None where none fits."""
    fitting = []
    for model in sorted(models, key=lambda model: model.size):
        its_plan = _plan(model, target, wanted, build)
        if not (errors(its_plan.findings) or no_room(model)):
            fitting.append((model, its_plan))
    # Sixteen bits answer no better than eight.
    fitting = [(model, its_plan) for model, its_plan in fitting if names.bits_of(model.file_name) <= 8] or fitting
    well = [(model, its_plan) for model, its_plan in fitting if _runs_well(model, its_plan, target)]
    whole = [model for model, its_plan in well if its_plan.kind in ("gpu", "split", "cpu")]
    if whole and names.bits_of(whole[-1].file_name) >= 4:
        return whole[-1]
    # It is slow or partly on the CPU, where each further bit costs speed.
    options = [model for model, _ in reversed(well or fitting)]
    return min(options, key=lambda model: usual_first(model.file_name), default=None)


def _plan(model: Model, target: Target, wanted: Settings, build: Build) -> MemoryPlan:
    return plan_job(Job(model, target, build, Companions(projector=model.projector_size)), wanted)


def _with_disk(its_plan: MemoryPlan, lack: Finding | None) -> MemoryPlan:
    if lack is None:
        return its_plan
    return replace(its_plan, summary=f"{its_plan.summary}; no room on disk", findings=(*its_plan.findings, lack))


def _best(planned: list[tuple[Model, MemoryPlan]], target: Target) -> Model:
    quick = [(model, its_plan) for model, its_plan in planned if _runs_well(model, its_plan, target)]
    if not quick:
        return min((model for model, _ in planned), key=lambda model: model.size)
    siblings = [(model, its_plan) for model, its_plan in quick if model.name == quick[-1][0].name]
    whole = [model for model, its_plan in siblings if not its_plan.cpu_expert_layers]
    options = whole or [model for model, _ in siblings]
    # Past four bits, more bits buy little, and cost time in every token and in the download.
    return next((model for model in options if _is_precise(model)), options[-1])


def _is_precise(model: Model) -> bool:
    return names.bits_of(model.id.partition(":")[2]) >= 4


def _is_quick(its_plan: MemoryPlan) -> bool:
    least = BEARABLE if its_plan.kind == "experts-on-cpu" else QUICK
    return its_plan.speed is None or its_plan.speed.tokens_per_second >= least


def _runs_well(model: Model, its_plan: MemoryPlan, target: Target) -> bool:
    if its_plan.findings or not _is_quick(its_plan):
        return False
    if its_plan.kind in ("gpu", "split"):
        unknown = any(gpu.vram is None and not (gpu.unified and target.ram) for gpu in target.gpus)
        return not unknown or its_plan.vram <= UNKNOWN_GPU_VRAM
    if "iq1" in model.id and its_plan.speed and its_plan.speed.tokens_per_second < QUICK:
        return False  # Under two bits a weight, too little of a model is left to wait for.
    # The prompt cache takes only what is spare.
    needed = its_plan.ram - ((its_plan.settings.prompt_cache_mib or 0) << 20)
    roomy = needed <= 0.9 * usable_ram(target.ram)
    if its_plan.kind == "cpu":
        return roomy and (target.ram_bandwidth is not None or model.size <= MAX_CPU_DOWNLOAD)
    return roomy and target.ram is not None
