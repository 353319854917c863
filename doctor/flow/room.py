"""What an engine and a model write to the disk. The choice of a model and the plan both count by it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache as remembered
from pathlib import Path

from msgspec import Struct

from doctor.flow.fitting import loads
from doctor.flow.obtaining import with_usable_projector, with_wanted_projector
from engine.adapters.registry import adapter_named
from engine.install.store import Store
from engine.models.choose import NoRoom
from engine.models.fetch import missing_of_estimate
from engine.models.hub import cache
from engine.models.model import Model
from feed.base.disk import lack_of_space
from feed.base.files import home
from feed.base.findings import Finding
from feed.catalog.packages import Package
from feed.match.selection import Candidate
from feed.net.download import missing_bytes


class EngineCost(Struct, frozen=True):
    download: int
    disk: dict[Path, int]


def engine_cost(candidate: Candidate, store: Store) -> EngineCost:
    """Of what is not installed yet, with its private libraries."""
    offer = candidate.offer
    space = store.needed_space(offer)
    download = missing_bytes(offer, store.cache) if space else 0
    for supplement in store.missing_supplements(offer, candidate.supplements):
        missing = missing_bytes(supplement.offer, store.cache)
        download, space = download + missing, space + missing + supplement.unpacked_size
    return EngineCost(download, {store.root: space})


def engines_copy(package: Package, model: Model) -> dict[Path, int]:
    """What the engine writes in order to load the model."""
    return {home() / "engine-data": adapter_named(package.engine).own_disk(model, package.version)}


def together(*needs: dict[Path, int]) -> dict[Path, int]:
    """Without the folders that get nothing."""
    return dict(sum(map(Counter, needs), Counter()))


def no_room_beside(candidates: Sequence[Candidate], store: Store, flags: tuple[str, ...] = ()) -> NoRoom:
    """Why the disk cannot take a model and the best of these engines that loads it."""
    cost: Callable[[int], EngineCost] = remembered(lambda place: engine_cost(candidates[place], store))

    def no_room(model: Model) -> Finding | None:
        if _is_here(model):
            return None
        known = [loads(each.offer, model) for each in candidates]
        place = next((known.index(answer) for answer in (True, None) if answer in known), 0)
        package = candidates[place].offer.package
        model = with_usable_projector(with_wanted_projector(model, flags), package)
        download = {cache.root(): missing_of_estimate(model) + model.projector_size}
        return lack_of_space(model.title, together(download, engines_copy(package, model), cost(place).disk))

    return no_room


def _is_here(model: Model) -> bool:
    return bool(model.path) or any(cache.find(str(model.repo), str(quant)) for quant in (model.quant, *model.formerly))
