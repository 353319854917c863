"""Step 2: from a request to a plan. Nothing is downloaded here but metadata and a model's header."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.flow.events import Planned, Question, Selected, Started, View, note, progress
from doctor.flow.fitting import refusal, selection_for
from doctor.flow.holdings import holdings
from doctor.flow.machine import Machine
from doctor.flow.memory import memory_for, planned_flags
from doctor.flow.menu import Menu
from doctor.flow.obtaining import with_usable_projector, with_wanted_projector
from doctor.flow.plan import Plan
from doctor.flow.recommending import best_for, recommendation
from doctor.flow.request import Request
from doctor.flow.room import engine_cost, engines_copy, no_room_beside, together
from doctor.flow.trusting import at_hand
from engine.adapters.registry import adapter_named
from engine.install.state import State
from engine.install.store import Store
from engine.models import fetch
from engine.models.catalog.families import known_families
from engine.models.found.inventory import take_inventory
from engine.models.model import Model
from engine.models.resolve import from_cache, refine, resolve
from feed.base.disk import require_space
from feed.base.failures import BadInput, Failure, Untrusted
from feed.base.findings import Finding, Fix
from feed.catalog.engines import same_name
from feed.catalog.packages import Offer
from feed.match.selection import Candidate, Selection
from feed.sources.local import local_offer
from feed.sources.shelf import Shelf, feed_shelf, source_shelf
from feed.sources.spec import offers_from

TRIAL_FAMILY = "smollm"


def make_plan(request: Request, machine: Machine, state: State, store: Store, view: View) -> Plan:
    view.show(Started("select", "Choosing a package"))
    shelf = _shelf(request, machine, state, store, view)
    request = _with_family(request, shelf.offers, machine, state, view)
    request, selection = _with_cpu_consent(request, shelf, machine, view)
    model, passed_over = _model(request, selection, machine, store, view)
    plan = _plan(request, shelf, machine, model, store, view)
    if model and model.estimated and not request.dry_run:
        # The catalog's figures have refused what cannot fit. The real files now settle the rest.
        view.show(Started("select", f"Reading the header of {model.title}"))
        plan = _plan(request, shelf, machine, refine(model, progress(view, "select")), store, view)
    plan = replace(plan, passed_over=passed_over)
    note(view, *plan.selection.findings, *(plan.memory.findings if plan.memory else ()))
    view.show(Planned(plan))
    return plan


def with_fallback(plan: Plan, candidate: Candidate, request: Request, machine: Machine, store: Store) -> Plan:
    """The plan for a later candidate, which has its own size, GPUs and flags, and must leave room for the model too."""
    ways = [(each.offer.package, each.gpus) for each in plan.selection.candidates]
    position = ways.index((candidate.offer.package, candidate.gpus))
    left = (candidate, *plan.selection.candidates[position + 1 :])
    selection = replace(plan.selection, candidates=left, rejected=(), findings=candidate.warnings)
    return _costed(selection, plan.model, request, machine, store)


def note_other_engine(candidate: Candidate, old: str | None, view: View) -> None:
    """Say so where the engine in use gives way to one that the user did not name."""
    new = candidate.offer.package.engine
    if old and not same_name(old, new):
        summary = f"{new} takes the place of {old}. Beyond the OpenAI API, clients will find it different."
        advice = f"To keep {old}, give `setup` --engine {old}. Afterwards, `doctor rollback` goes back."
        note(view, Finding("engine.replaced", "warning", summary, fix=Fix(advice)))


def require_trust(plan: Plan, request: Request, view: View) -> None:
    """Refuse an unsigned package that the user has not accepted. `--yes` agrees to a download, never to trust."""
    offer = plan.candidate.offer
    if offer.trust == "signed":
        return
    summary = f"No trusted key has signed {offer.package.label}; its trust level is: {offer.trust}."
    question = Question("unsigned", f"{summary} Run it all the same?")
    if not (request.allow_unsigned or request.dry_run or view.confirm(question)):
        raise Untrusted("trust.unsigned", summary, f"If you trust {offer.feed}, add --allow-unsigned.")
    note(view, Finding("trust.unsigned", "warning", summary))


def _shelf(request: Request, machine: Machine, state: State, store: Store, view: View) -> Shelf:
    tick, engine, unsigned = progress(view, "select"), request.engine, request.allow_unsigned
    if state.pinned and state.engine:
        shelf = source_shelf([_pinned(request, state.engine.install, store)], allow_unsigned=True)
    elif request.package:
        shelf = source_shelf([local_offer(request.package, engine=engine, progress=tick)])
    elif request.source:
        offers = offers_from(request.source, machine.target, engine=engine, key=request.key, progress=tick)
        shelf = source_shelf(offers, allow_unsigned=unsigned, progress=tick)
    else:
        shelf = feed_shelf(request.feed, machine.target.platform, engine=engine, allow_unsigned=unsigned, progress=tick)
    shelf.at_hand = at_hand(store)
    note(view, *shelf.findings)
    return shelf


def _pinned(request: Request, install: str, store: Store) -> Offer:
    try:
        offer = store.get(install).offer
    except Failure as failure:
        # Its own advice is to run `setup`, which would only end here again.
        raise Failure.of(replace(failure.finding, fix=Fix("Run `doctor pin --off`, and then `setup`."))) from failure
    other_engine = request.engine and not same_name(request.engine, offer.package.engine)
    if request.package or request.source or other_engine or request.feed not in (None, offer.feed):
        raise BadInput("input.usage", f"{offer.package.label} is pinned.", "Run `doctor pin --off` to change engines.")
    return offer


def _with_family(request: Request, offers: Sequence[Offer], machine: Machine, state: State, view: View) -> Request:
    """The request with its family settled. A user who is asked may answer with a model of their own instead."""
    if request.family is None and (request.engine_only or request.model):
        return replace(request, family=state.family if request.model and request.keep_model else None)
    families = known_families()
    if request.family is not None:
        request = replace(request, family=families.spelled(request.family, offers))
    note(view, *families.findings)
    if request.family is not None:
        return request
    menu = Menu(
        families=families.listed,
        default=last.name if (last := families.find(state.family)) else TRIAL_FAMILY,
        holdings=lambda: holdings(take_inventory(), offers, machine, replace(request, allow_cpu=True)),
    )
    chosen = view.choose_family(menu)
    return replace(request, family=chosen) if isinstance(chosen, str) else replace(request, model=chosen.spec)


def _select(request: Request, shelf: Shelf, machine: Machine, model: Model | None = None) -> Selection:
    return shelf.choose(lambda offers: selection_for(offers, machine, request, model))


def _with_cpu_consent(request: Request, shelf: Shelf, machine: Machine, view: View) -> tuple[Request, Selection]:
    selection = _select(request, shelf, machine)
    if not selection.candidates and selection.cpu_would_fit:
        why = machine.faults or selection.findings
        if view.confirm(Question("cpu", "No package can use the GPU. Run on the CPU instead?", why)):
            request = replace(request, allow_cpu=True)
            selection = _select(request, shelf, machine)
    if not selection.candidates:
        view.show(Selected(selection))
        raise refusal(selection, machine)
    note(view, *machine.faults)
    return request, selection


def _model(
    request: Request, selection: Selection, machine: Machine, store: Store, view: View
) -> tuple[Model | None, str | None]:
    """The model that is named or chosen, and why a better one was passed over."""
    if request.kept_model:
        return request.kept_model, None
    no_room = no_room_beside(selection.candidates, store, request.flags)
    if request.model:
        # With --engine-only, a named model still rules out the builds that could not load it.
        best = best_for(selection.candidates[0], machine, request.wish, no_room)
        return resolve(request.model, request.family, progress(view, "select"), best), None
    if request.engine_only or request.family is None:
        return None, None
    if known_families().find(request.family) is None:
        raise BadInput(
            "input.usage",
            f"A package serves {request.family}, but no feed lists models of that family.",
            "Name one with --model, or install the engine alone with --engine-only.",
        )
    advised = recommendation(request.family, selection.candidates, machine, request.wish, no_room)
    chosen = view.choose_model(advised.choices)
    took_advice = any(choice.recommended and choice.model == chosen for choice in advised.choices)
    return from_cache(chosen), advised.passed_over if took_advice else None


def _plan(request: Request, shelf: Shelf, machine: Machine, model: Model | None, store: Store, view: View) -> Plan:
    model = model and with_wanted_projector(model, request.flags)
    selection = _select(request, shelf, machine, model)
    view.show(Selected(selection))
    if selection.selected is None:
        raise refusal(selection, machine)
    return _costed(selection, None if request.engine_only else model, request, machine, store)


def _costed(selection: Selection, model: Model | None, request: Request, machine: Machine, store: Store) -> Plan:
    candidate = selection.candidates[0]
    offer = candidate.offer
    model = model and with_usable_projector(model, offer.package)
    cost = engine_cost(candidate, store)
    for_model = (fetch.needed_space(model), engines_copy(offer.package, model)) if model else ()
    disk = together(*for_model, cost.disk)
    require_space("This", disk)
    memory = memory_for(candidate, model, machine, request.wish) if model else None
    return Plan(
        selection=selection,
        family=request.family or (model.family if model else None),
        model=model,
        memory=memory,
        flags=planned_flags(adapter_named(offer.package.engine), memory) if memory else (),
        engine_download=cost.download,
        model_download=fetch.missing_bytes(model) if model else 0,
        disk=disk,
    )
