"""A family's models, each with the best engine that loads it, and why a better model is not among them."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from doctor.flow.fitting import loads
from doctor.flow.machine import Machine
from doctor.flow.memory import Wish, build_of
from engine.adapters.registry import adapter_named
from engine.models.catalog.families import known_families
from engine.models.choose import Accept, Choice, NoRoom, any_disk, best_file, choices
from engine.models.model import Model
from engine.models.resolve import Best
from feed.base.findings import errors
from feed.match.selection import Candidate


class Recommendation(Struct, frozen=True):
    choices: tuple[Choice, ...]
    """Least capable first. Where no engine loads any model, all of them, so that the plan says what is wrong."""
    passed_over: str | None = None
    """The model that a newer engine would have got, and why it is not offered."""


def recommendation(
    family: str, candidates: Sequence[Candidate], machine: Machine, wish: Wish, no_room: NoRoom = any_disk
) -> Recommendation:
    """The most capable model that runs well on any of the engines. No model pulls the choice from a GPU to the CPU."""
    peers = [each for each in candidates if bool(each.gpus) == bool(candidates[0].gpus)]
    listing = partial(_choices, family, machine, wish, no_room)
    # An engine that only might load a model counts where none is known to load any.
    telling = filter(_tells_what_it_loads, peers)
    lists = [listed for each in telling if (listed := listing(each, partial(_is_known_to_load, each)))]
    lists = lists or [listed for each in peers if (listed := listing(each, partial(_may_load, each)))]
    ideal = listing(peers[0], lambda _: True)
    if not lists:
        return Recommendation(ideal)

    capability = known_families().named(family).models.index
    best = max(lists, key=lambda listed: (_runs(listed), capability(_recommended(listed).model)))
    offered: dict[str, Choice] = {}
    for choice in (choice for listed in lists for choice in listed):
        offered.setdefault(choice.model.id, replace(choice, recommended=False))
    chosen, wished = _recommended(best), _recommended(ideal).model
    offered[chosen.model.id] = chosen
    merged = tuple(sorted(offered.values(), key=lambda choice: capability(choice.model)))
    if wished.id in offered or capability(wished) < capability(chosen.model):
        return Recommendation(merged, _why_superseded(chosen.model, ideal))
    return Recommendation(merged, _why_passed_over(wished, peers))


def best_for(candidate: Candidate, machine: Machine, wish: Wish, no_room: NoRoom = any_disk) -> Best:
    """How to choose among a repository's files for this engine and machine."""
    adapter = adapter_named(candidate.offer.package.engine)
    wanted, build = wish.wanted(adapter), build_of(adapter, candidate, machine)
    return partial(best_file, target=machine.target_for(candidate), wanted=wanted, build=build, no_room=no_room)


def _choices(
    family: str, machine: Machine, wish: Wish, no_room: NoRoom, candidate: Candidate, accept: Accept
) -> tuple[Choice, ...]:
    adapter = adapter_named(candidate.offer.package.engine)
    wanted, build = wish.wanted(adapter), build_of(adapter, candidate, machine)
    return choices(family, machine.target_for(candidate), accept=accept, wanted=wanted, build=build, no_room=no_room)


def _tells_what_it_loads(candidate: Candidate) -> bool:
    package = candidate.offer.package
    return package.needs.model_archs is not None or not adapter_named(package.engine).loads_any_gguf


def _is_known_to_load(candidate: Candidate, model: Model) -> bool:
    return loads(candidate.offer, model) is True


def _may_load(candidate: Candidate, model: Model) -> bool:
    return loads(candidate.offer, model) is not False


def _recommended(listed: Sequence[Choice]) -> Choice:
    return next(choice for choice in listed if choice.recommended)


def _runs(listed: Sequence[Choice]) -> bool:
    """Where nothing runs well, a list still recommends its smallest model."""
    choice = _recommended(listed)
    return choice.quick and not choice.plan.findings


def _why_superseded(model: Model, listed: Sequence[Choice]) -> str | None:
    """For an old model, what keeps the smallest of the family's current ones from being chosen."""
    later = [each for each in listed if not each.model.superseded]
    if not (model.superseded and later):
        return None
    current = min(later, key=lambda each: each.model.size)
    reason = f"{current.model.title}, the smallest current model: {current.plan.summary}"
    if current.plan.speed:
        reason += f", at about {current.plan.speed.rounded} tokens/s"
    # Such as raising WSL2's share of the RAM.
    cures = [finding.fix.text for finding in errors(current.plan.findings) if finding.fix.commands]
    return ". ".join([reason, *cures])


def _why_passed_over(model: Model, peers: Sequence[Candidate]) -> str:
    if model.engines:
        return f"{model.title} would fit, but only {' or '.join(model.engines)} loads it"
    where = "for this GPU" if peers[0].gpus else "for this machine"
    dated = [each.offer.package for each in peers if each.offer.package.released]
    newest = max(dated, key=lambda package: str(package.released), default=None)
    needs = ", ".join([model.shape.architecture, *(f"{engine} {version} or later" for engine, version in model.since)])
    reason = f"{model.title} would fit, but no engine {where} is known to load it ({needs})"
    return f"{reason}; the newest is {newest.dated_label}" if newest else reason
