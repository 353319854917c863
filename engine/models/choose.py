"""A family's models on one machine, and which of them to recommend."""

from collections.abc import Callable

from msgspec import Struct

from engine.models.families import FAMILIES, Family
from engine.models.model import Model
from engine.models.plan import MemoryPlan, plan, usable_ram
from feed.failures import BadInput
from feed.target import Target

# Each token reads every active weight once, so these bound the time a token takes on an ordinary desktop's memory.
MAX_CPU_BYTES_A_TOKEN = 2_600_000_000
MAX_EXPERT_BYTES_A_TOKEN = 4_000_000_000
MAX_CPU_DOWNLOAD = 6_000_000_000
UNKNOWN_GPU_VRAM = 8_000_000_000
"""What a recommendation counts on from a GPU whose memory is unknown."""
_GOOD_BITS = ("q4", "ud-q4", "q5", "q6", "q8", "f16")

Accept = Callable[[Model], bool]


class Choice(Struct, frozen=True):
    model: Model
    plan: MemoryPlan
    recommended: bool


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise BadInput(
            "input.usage",
            f"There is no catalog of models for the family {name!r}.",
            f"Choose one of {', '.join(FAMILIES)}, or name a model with --model.",
        )
    return FAMILIES[name]


def choices(
    family: str, target: Target, *, accept: Accept = lambda _: True, context: int | None = None
) -> tuple[Choice, ...]:
    """The models that `accept` allows, least capable first. Needs no network."""
    planned = [(model, plan(model, target, context=context)) for model in family_named(family).models if accept(model)]
    best = _best(planned, target) if planned else None
    return tuple(Choice(model, its_plan, model is best) for model, its_plan in planned)


def recommend(family: str, target: Target, *, accept: Accept = lambda _: True, context: int | None = None) -> Model:
    """The most capable model that runs well. Failing that, the smallest, whose plan says what is wrong."""
    allowed = choices(family, target, accept=accept, context=context) or choices(family, target, context=context)
    return next(choice.model for choice in allowed if choice.recommended)


def _best(planned: list[tuple[Model, MemoryPlan]], target: Target) -> Model:
    quick = [model for model, its_plan in planned if _runs_well(model, its_plan, target)]
    if not quick:
        return min((model for model, _ in planned), key=lambda model: model.size)
    # Past four bits, more bits buy little, and cost time in every token and in the download.
    name = quick[-1].id.partition(":")[0]
    siblings = [model for model in quick if model.id.partition(":")[0] == name]
    return next((model for model in siblings if model.id.partition(":")[2].startswith(_GOOD_BITS)), siblings[-1])


def _runs_well(model: Model, its_plan: MemoryPlan, target: Target) -> bool:
    shape = model.shape
    share = shape.experts_used / shape.expert_count if shape.expert_count else 1
    idle = sum(block.experts for block in shape.blocks) * (1 - share)
    roomy = its_plan.ram <= 0.9 * usable_ram(target.ram) and not its_plan.findings
    match its_plan.kind:
        case "gpu" | "split":
            unknown = any(gpu.vram is None and not (gpu.unified and target.ram) for gpu in target.gpus)
            return not its_plan.findings and (not unknown or its_plan.vram <= UNKNOWN_GPU_VRAM)
        case "experts-on-cpu":
            on_cpu = sum(block.experts for block in shape.blocks[: its_plan.cpu_expert_layers])
            return roomy and target.ram is not None and on_cpu * share <= MAX_EXPERT_BYTES_A_TOKEN
        case "cpu":
            return roomy and model.size <= MAX_CPU_DOWNLOAD and shape.weights - idle <= MAX_CPU_BYTES_A_TOKEN
    return False
