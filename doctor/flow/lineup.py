"""`doctor add` and `doctor drop`: which models share the endpoint, now and at every later start."""

from collections.abc import Callable

from msgspec.structs import replace

from doctor.flow import deploying, serving
from doctor.flow.events import Passed, Started, View, progress
from doctor.flow.fitting import fit_installed
from doctor.flow.machine import Machine, survey
from doctor.flow.memory import Wish
from doctor.flow.obtaining import obtain, obtain_projector, with_usable_projector, with_wanted_projector
from doctor.flow.orders import Order
from doctor.flow.proving import Proven, require_loadable
from doctor.flow.readiness import require_intact
from doctor.flow.recommending import best_for
from doctor.flow.request import Listening
from doctor.flow.room import no_room_beside
from doctor.flow.sharing import idle, require_fit, require_router, shares_of
from engine.adapters.base import Demand
from engine.install import paths
from engine.install.deployment import Deployment, ModelFile, Served
from engine.install.servers import RunningServer, running_servers
from engine.install.state import read_state
from engine.install.store import Store
from engine.models.model import Model
from engine.models.resolve import refine, resolve
from feed.base.failures import BadInput, Failure
from feed.base.files import home
from feed.base.findings import Fix
from feed.catalog.engines import PREFERRED


def run_add(
    spec: str, view: View, *, name: str | None, context: int | None, flags: tuple[str, ...], port: int | None
) -> None:
    """Fetch a model and serve it beside the others. All that can rule it out is checked before the download."""
    state, flags = read_state(home()), paths.anchored(flags)
    state.require_engine()
    serving.require_passable(flags)
    paths.require_files(flags)
    running = _server(port, view)
    live = (running and running.deployment) or state.deployment
    require_intact(live, view)
    view.show(Started("select", f"Looking up {spec}"))
    proven, machine = _installed(live, view)
    _require_flags(proven, flags, running)
    no_room = no_room_beside([proven.candidate], Store(home()), flags)
    best, tick = best_for(proven.candidate, machine, Wish.of(context, flags), no_room), progress(view, "select")
    model = with_wanted_projector(refine(resolve(spec, None, tick, best), tick), flags)
    model = with_usable_projector(model, proven.candidate.offer.package)
    if name is None:
        name = serving.served_name(model)
        if model.path and any(each.name == name and each.path != model.path for each in live.models):
            raise BadInput("input.usage", f"Another file is served as {name}.", "Give this one a --name.")
    name = serving.checked_name(name)
    if any(each.main and each.main.name == name for each in (live, state.deployment)):
        raise BadInput("input.usage", f"{name} is served already.", "--name serves it a second time, under that name.")
    served = Served(name=name, file=ModelFile(path=""), manifest=model.manifest, context=context, flags=flags)
    _require_room(live.with_model(served), model, name, proven, machine, view)
    served = replace(served, projector=obtain_projector(model, view), file=obtain(model, state.deployment, view))
    _change(lambda deployment: deployment.with_model(served), _server(port, view), view)


def run_drop(name: str, view: View, *, port: int | None) -> None:
    """Stop serving one model. Its files stay."""
    state, running = read_state(home()), _server(port, view)
    live = (running and running.deployment) or state.deployment
    known = replace(live, models=tuple({each.name: each for each in (*state.deployment.models, *live.models)}.values()))
    dropped = known.named(name)
    if not live.without(dropped.name).models:
        raise BadInput("input.usage", f"{dropped.name} is the only model.", "`doctor stop` stops the server.")
    _change(lambda deployment: deployment.without(dropped.name), running, view)
    view.show(Passed("model", f"{dropped.name} is dropped. Its file stays at {dropped.path}"))


def _server(port: int | None, view: View) -> RunningServer | None:
    running = deploying.once_loaded(deploying.chosen_server(port), view)
    if running and running.id is None:
        summary = f"The server at {running.url} was started by an earlier release, and cannot be switched."
        raise Failure("state.busy", summary, "Run `doctor stop`, this command, and `doctor serve --detach`.")
    return running


def _installed(deployment: Deployment, view: View) -> tuple[Proven, Machine]:
    engine = deployment.engine
    assert engine
    install = Store(home()).get(engine.install)
    machine = idle(survey(view, wants_gpu=not engine.cpu, serving=bool(running_servers(home()))))
    candidate = fit_installed(install.offer, machine, engine)
    return Proven(machine.runtime(install, candidate), candidate), machine


def _require_flags(proven: Proven, flags: tuple[str, ...], running: RunningServer | None) -> None:
    """Flags that the engine does not take would be stored, and fail every later start."""
    if reason := proven.runtime.adapter.cannot_serve(Demand(flags=flags)):
        then = f"--detach --port {running.port}" if running else "--no-serve"
        command = f"setup --engine {PREFERRED.name} --yes {then}"
        advice = f"Leave them out. Or move to {PREFERRED.title}, which keeps the models, and repeat your command."
        raise BadInput("input.usage", f"{reason}.", Fix(advice, (command,)))


def _require_room(
    deployment: Deployment, model: Model, name: str, proven: Proven, machine: Machine, view: View
) -> None:
    if len(deployment.models) > 1:
        require_router(proven.runtime, view)
    require_loadable(proven.runtime, model)
    require_fit(shares_of(deployment, proven, machine, {name: model})[-1], proven.candidate, machine)


def _change(change: Callable[[Deployment], Deployment], running: RunningServer | None, view: View) -> None:
    """The running server may have options of its own, so the change is made to it and to the state alike."""
    live = running and running.deployment and change(running.deployment)
    if live:
        require_intact(live, view)
    with deploying.on_trial(lambda state: replace(state, deployment=change(state.deployment))) as state:
        if not (running and live):
            view.show(Passed("start", f"`doctor serve` will serve {state.deployment.name}"))
            return
        order = Order(deployment=live, endpoint=serving.endpoint_for(Listening(port=running.port), None, ()))
        with deploying.deployed(order, view, "detached", running):
            pass
