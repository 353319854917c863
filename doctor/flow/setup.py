"""`setup`: the six steps in order."""

import contextlib

from msgspec.structs import replace

from doctor.flow import serving
from doctor.flow.events import Passed, Question, Started, View, note, progress
from doctor.flow.machine import survey
from doctor.flow.plan import Plan
from doctor.flow.planning import make_plan, require_trust
from doctor.flow.proving import activated, first_proven, precompiling
from doctor.flow.request import Request
from engine.adapters.registry import adapter_named
from engine.lifecycle import prune
from engine.models.fetch import fetch
from engine.models.model import Model
from engine.state import Served, State, read_state, state_path, write_state
from engine.store import Store
from feed.failures import BadInput, Failure
from feed.files import home
from feed.findings import Fix
from feed.text import size


def run_setup(request: Request, view: View) -> None:
    """When it serves, it ends only by an exception: the user's stop, or a failure."""
    store = Store(home())
    serves = request.serve and not (request.engine_only or request.dry_run)
    with contextlib.ExitStack() as server_lifetime:
        with contextlib.nullcontext() if request.dry_run else store.lock():
            before = _read_or_set_aside(request, view)
            request = _as_before(request, before, store)
            endpoint = serving.endpoint_for(request.listening, before.port, request.flags)
            if serves:
                endpoint = serving.free_endpoint(endpoint, request.listening, view)
            machine = survey(view)
            plan = make_plan(request, machine, before, store, view)
            if serves:
                serving.require_key_support(adapter_named(plan.candidate.offer.package.engine), endpoint)
            require_trust(plan, request, view)
            if request.dry_run:
                return
            _require_consent(plan, view)

            proven = first_proven(plan.selection.candidates, machine, plan.model, store, view, request.context)
            state = activated(before, proven, machine, request.feed, request.precompile, request.flags)
            state = replace(state, port=request.listening.port or before.port, family=plan.family or before.family)
            if plan.model:
                with precompiling(proven, machine, view, wanted=request.precompile):
                    state = replace(state, model=_fetch(plan.model, request, before, view), family=plan.family)
            # Written before the server starts, so that whoever can reach it can also start it again.
            write_state(home(), state)
            if not plan.model and (step := proven.runtime.adapter.next_step(proven.runtime.program)):
                note(view, step)
            if serves and state.model:
                try:
                    started = serving.running(proven, machine, state.model, endpoint, request.flags, view)
                    with contextlib.ExitStack() as starting:
                        server = starting.enter_context(started)
                        serving.announce(server, view)
                        serving.first_answer(server, view)
                        server_lifetime.enter_context(starting.pop_all())
                except Failure:
                    write_state(home(), before)
                    raise
            prune(store, state)
        if serves:
            serving.watch(server, view)


def _read_or_set_aside(request: Request, view: View) -> State:
    try:
        return read_state(home())
    except Failure as failure:
        if failure.finding.id != "state.damaged":
            raise
        aside = state_path(home()).with_suffix(".damaged")
        if not request.dry_run:
            state_path(home()).replace(aside)
        note(view, replace(failure.finding, fix=Fix(f"Setup starts afresh, and keeps the file as {aside}.")))
        return State()


def _as_before(request: Request, before: State, store: Store) -> Request:
    """A `setup` that names neither model nor engine repairs or refits what is there, rather than starting over."""
    named = request.engine or request.feed or request.source or request.package
    if named or not request.keep_model or before.engine is None:
        return request
    offers = [install.offer for install in store.installs() if install.id == before.engine.install]
    if not offers or offers[0].trust != "signed":
        return request
    flags = request.flags or before.engine.flags
    return replace(request, engine=offers[0].package.engine, feed=before.engine.feed, flags=flags)


def _require_consent(plan: Plan, view: View) -> None:
    action = f"Download {size(plan.download)} and install?" if plan.download else "Nothing to download. Go on?"
    if not view.confirm(Question("plan", action)):
        raise BadInput(
            "input.usage",
            "Nothing was installed: without a terminal to ask in, setup needs --yes.",
            "Add --yes to carry out this plan, or --dry-run only to see it.",
        )


def _fetch(model: Model, request: Request, before: State, view: View) -> Served:
    view.show(Started("model", f"Fetching {model.title} ({size(model.size)})"))
    path = str(fetch(model, progress(view, "model")))
    view.show(Passed("model", f"{model.title} is at {path}"))
    if before.model and before.model.path == path and request.keep_model:
        return replace(before.model, context=request.context or before.model.context)
    return Served(name=serving.served_name(model), path=path, context=request.context)
