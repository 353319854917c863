"""An app that was probed, as the evidence that the rules read."""

from typing import cast, get_args

from msgspec.structs import replace

from doctor.diagnosis.apps import scene
from doctor.diagnosis.apps.obstacles import blinded
from doctor.diagnosis.apps.placing import placed, said
from doctor.diagnosis.examination import Examination
from doctor.evidence import known
from doctor.evidence.app import App, Load
from doctor.evidence.known import Evidence, Fact, Run
from doctor.evidence.source import Source
from feed.base.text import size
from feed.hardware.lookup import cpu_feature_names
from feed.hardware.target import Target

ON_TORCH = ("pytorch", "vllm")


def evidence_of(app: App, load: Load | None, examination: Examination, target: Target) -> Evidence:
    """For one of its models, or for the app alone where it shows none."""
    snapshot = examination.snapshot
    run = _of_build(app, target)
    gpus = [(gpu, f"this machine has {gpu.label}" + (f", {size(gpu.vram)}" if gpu.vram else "")) for gpu in target.gpus]
    evidence = Evidence(
        machine=scene.machine_for(app, snapshot),
        gpus=tuple(Fact(gpu, Source("machine", words)) for gpu, words in gpus),
        gpu_count=max(len(snapshot.nvml.cards) + len(snapshot.kernel.amd), len(gpus)),
        run=run,
        sources={name: said(f"{name}={value}") for name, value in app.env.items()},
    )
    if load is None or app.engine in ON_TORCH:
        return evidence
    if load.asked.threads and load.cpus:
        threads = Fact(load.asked.threads, said(f"it was started with {load.spelled.get('threads')}"))
        run = replace(run, threads=threads, cpus=Fact(load.cpus, said(f"CPUs that it may use: {load.cpus}")))
    if hidden := blinded(app, evidence, target):
        run = replace(run, gpus_seen=Fact(0, hidden.sources[0]))
    return replace(evidence, run=placed(run, app, load, target, snapshot.holders))


def _of_build(app: App, target: Target) -> Run:
    build, built, loaded = app.build, None, None
    if build.backends is not None:
        names = frozenset(backend.name for backend in build.backends)
        built = Fact(names, Source("app", f"{app.program} has {_back_ends(names)}"))
        if app.loads and app.engine not in ON_TORCH:
            names = frozenset(backend.name for backend in build.backends if backend.loaded)
            loaded = Fact(names, said(f"it has loaded {_back_ends(names)}"))
    features = None
    if build.cpu_features is not None:
        words = cpu_feature_names(build.cpu_features) or "no vector instructions beyond SSE2"
        features = Fact(frozenset(build.cpu_features), Source("app", f"{build.cpu_code} is built with {words}"))
    return Run(
        app=cast(known.App, app.engine) if app.engine in get_args(known.App) else None,
        backends_built=built,
        backends_loaded=loaded,
        torch=Fact(app.version, said("")) if app.engine == "pytorch" and app.version else None,
        # Until a model is placed, the CPU's code matters only where no GPU will take it.
        cpu_features=features if app.loads or not scene.serving(app, target) or not target.gpus else None,
        replaced=Fact(app.replaced, said(f"{app.replaced} was installed after it started")) if app.replaced else None,
    )


def _back_ends(names: frozenset[str]) -> str:
    return f"the GPU back ends {', '.join(sorted(names))}" if names else "no back end for a GPU"
