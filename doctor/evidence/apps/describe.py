"""One running app, from its processes: its build, its models, and what its API and its log add."""

import os
import re

from msgspec.structs import replace

from doctor.evidence.app import App, Build, Load
from doctor.evidence.apps import api, builds, flags, journal, lm_studio, loads, python, surroundings
from doctor.evidence.apps.linking import View
from doctor.evidence.apps.processes import Observed
from doctor.evidence.apps.recognise import PYTHON_PACKAGES, command_of, program_of
from doctor.evidence.search_path import kind_of, name_of

_ON_TORCH = ("pytorch", "vllm")


def describe(engine: str, members: list[Observed]) -> App:
    """`members` are the app's main process and then its helpers."""
    head = members[0]
    unit, user_unit = surroundings.unit_of(head, engine)
    helpers = tuple(member.pid for member in members[1:])
    app = App(engine=engine, pid=head.pid, helpers=helpers, service=unit, user_unit=user_unit)
    if not head.readable:
        return replace(app, unseen="this user may not look into its process")
    mapped = frozenset(path for member in members for path in member.mapped or ())
    view = View(head.env, head.root, mapped)
    app = replace(
        app,
        program=program_of(head),
        container=surroundings.container_of(head),
        env=flags.steering(head.env),
        gpu_given=surroundings.is_given_a_gpu(head),
        gpu_open=None if head.opened is None else any(member.gpu_open for member in members),
        libcuda=next((path for path in sorted(mapped) if kind_of(path) == "cuda"), None),
        replaced=surroundings.replaced_file(head, engine, _own_files(engine, head)),
    )
    if engine in PYTHON_PACKAGES and (site := python.site_holding(engine, mapped)):
        program = python.interpreter_of(site, view) or app.program
        app = replace(app, program=program, version=python.version_of(engine, site, view))
        app = replace(app, build=python.torch_build(site, view)) if engine in _ON_TORCH else app
    if engine in _ON_TORCH:
        return replace(app, loads=_torch_loads(engine, members))
    app = _ollama(app, members) if engine == "ollama" else _server(app, members)
    return _with_log(replace(app, build=_build(app, members, view)), head)


def _own_files(engine: str, head: Observed) -> list[str]:
    """Those of the engine itself. A newer Python or C library under it changes nothing."""
    if engine in PYTHON_PACKAGES:
        return [path for path in head.mapped or () if re.search(rf"[/\\]{PYTHON_PACKAGES[engine]}[/\\]", path)]
    return [program_of(head), *filter(builds.is_engine_file, head.mapped or ())]


def _build(app: App, members: list[Observed], view: View) -> Build:
    if app.engine == "ollama" and len(members) == 1 and command_of(members[0])[1] != "runner":
        # The server itself loads no back end: its runners do.
        return builds.build_on_disk(app.engine, app.program, view, deep=False)
    if members[0].mapped is None:
        return Build()
    build = builds.running_build(app.engine, app.program, view)
    backends = build.backends or ()
    if app.engine == "lm-studio":
        folder, runtime = os.path.split(os.path.dirname(build.cpu_code))
        return replace(build, backends=lm_studio.gpu_runtimes(folder, runtime, view.root))
    bare = app.loads and build.cpu_code == app.program and build.cpu_features is None
    if app.engine == "ollama" and bare and builds.is_modular_ollama(app.program, view):
        # Its vector code is all in the libraries that it has not loaded.
        build = replace(build, cpu_features=())
    if app.engine == "ollama" and not any(backend.loaded for backend in backends):
        # It passes over a back end that has no code for the card.
        return replace(build, backends=tuple(builds.with_gpu_code(backend, view) for backend in backends))
    return build


def _load_in(seen: Observed, engine: str, model: str | None = None) -> Load | None:
    words = command_of(seen)[1:]
    # In `python -m NAME`, that flag names no model.
    told = flags.told(words[2:] if words[:1] == ("-m",) and engine in PYTHON_PACKAGES else words, seen.env)
    files = loads.model_files(seen)
    path = told.model or model or max(files, key=lambda file: (seen.mapped or {}).get(file, 0), default=None)
    path = path or next((word for word in words if word.lower().endswith(".gguf")), None)
    if path is None:
        return None
    # An address may hold a token, and names no file here.
    return loads.with_model(told.load, path.partition("?")[0] if "://" in path else path, seen)


def _server(app: App, members: list[Observed]) -> App:
    """llama.cpp and all that are made from it."""
    head = members[0]
    address = api.own_address(head) if app.engine == "llama.cpp" and "server" in name_of(app.program) else None
    status, properties = api.ask(address, "/props") if address else (0, {})
    if status == 503:
        return replace(app, state="loading")
    if isinstance(build := properties.get("build_info"), str):
        app = replace(app, version=build[:40])
    if properties.get("is_sleeping") is True or properties.get("role") == "router":
        return replace(app, state="idle")
    model = properties.get("model_path")
    found = (_load_in(seen, app.engine, model if isinstance(model, str) else None) for seen in reversed(members))
    if (load := next(filter(None, found), None)) is None:
        return app
    if each_slot := loads.count_in(properties.get("default_generation_settings"), "n_ctx", 1 << 24):
        load = replace(load, context=load.context or min(each_slot * (load.asked.slots or 1), 1 << 30))
    return replace(app, loads=(load,))


def _ollama(app: App, members: list[Observed]) -> App:
    runners = [load for seen in members if (load := _load_in(seen, "ollama"))]
    address = api.own_address(members[0]) if command_of(members[0])[1] != "runner" else None
    status, answer = api.ask(address, "/api/ps") if address else (0, {})
    if address is None or status != 200:
        return replace(app, loads=tuple(runners), state="running" if runners else "idle")
    version = api.ask(address, "/api/version")[1].get("version")
    app = replace(app, version=version[:40] if isinstance(version, str) else None)
    reported = loads.reported_by_ollama(answer)
    if not reported:
        return replace(app, state="loading" if runners else "idle")
    return replace(app, loads=tuple(_joined(load, runners, len(reported)) for load in reported))


def _joined(reported: Load, runners: list[Load], count: int) -> Load:
    """ollama's own account of a model, with what its runner shows. The API does not say which runner that is."""
    if len(runners) != 1 or count != 1:
        return reported
    runner = runners[0]
    context = runner.context or reported.context
    return replace(runner, name=reported.name, size=reported.size, on_gpu=reported.on_gpu, context=context)


def _torch_loads(engine: str, members: list[Observed]) -> tuple[Load, ...]:
    """PyTorch shows no model from outside, but for a mapped file. vLLM is told of its own."""
    words = command_of(members[0])
    if engine == "vllm":
        told = flags.told(words[3:], {})
        named = words[words.index("serve") + 1 :][:1] if "serve" in words else ()
        model = next((word for word in named if not word.startswith("-")), told.model or "")
        return (replace(told.load, name=name_of(model.rstrip("/"))),)
    weights = [path for seen in members for path in seen.mapped or () if path.endswith(".safetensors")]
    return tuple(Load(name=name_of(path)) for path in weights[:1])


def _with_log(app: App, head: Observed) -> App:
    named = flags.told(command_of(head)[1:], head.env).log
    log = journal.tail(head.reach(named)) if named else journal.tail(f"/proc/{head.pid}/fd/2")
    if not log and app.service:
        log = journal.of_unit(app.service, app.user_unit)
    if not log and app.engine == "ollama":
        log = journal.of_ollama_app()
    said = journal.logged(log)
    app = replace(app, refused_arch=said.refused_arch, log_lines=said.backend_trouble)
    # A log may be shared with earlier runs and other models, so it counts only where its layers are this model's.
    if said.layers and len(app.loads) == 1 and (shape := app.loads[0].shape) and said.layers[1] == shape.layers + 1:
        return replace(app, loads=(replace(app.loads[0], gpu_layers=said.layers[0], layers=said.layers[1]),))
    return app
