"""Says for each app where its models are and what is wrong, by the same rules that read a log."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.diagnosis.apps import obstacles, scene
from doctor.diagnosis.apps.exact import made_exact, without
from doctor.diagnosis.apps.runs import ON_TORCH, evidence_of
from doctor.diagnosis.apps.verdicts import AppVerdict, ModelPlace, Place, title_of
from doctor.diagnosis.diagnoser import conclude
from doctor.diagnosis.examination import Examination
from doctor.diagnosis.rules import fallback, offload, ollama, placement, slowness, stale
from doctor.diagnosis.rules.leads import Lead
from doctor.evidence.app import App, Load
from doctor.evidence.known import Evidence
from feed.base.findings import Finding, Fix
from feed.hardware.target import Target

_CPU_ON_PURPOSE = ("-1", "none")  # As ollama's and PyTorch's users are told to hide the GPU.
_WORDS: dict[Place, str] = {
    "gpu": "all on the GPU",
    "split": "partly on the CPU",
    "cpu": "on the CPU",
    "unknown": "in a place that could not be seen",
}


def verdict_on(app: App, examination: Examination) -> AppVerdict:
    if app.unseen:
        return _verdict(app, (), (_unseen(app),))
    target = scene.target_for(app, examination)
    places: list[ModelPlace] = []
    findings: list[Finding] = []
    for load in app.loads or (None,):
        evidence = evidence_of(app, load, examination, target)
        leads = [made_exact(lead, app, load, evidence) for lead in _leads(app, load, evidence, target)]
        for found in conclude(evidence, leads):
            of_model = load and load.name and len(app.loads) > 1 and found.id.endswith(("offload", "fallback"))
            subject = title_of(app) + (f", {load.name}" if load and of_model else "")
            findings.append(Finding(found.id, found.severity, f"{subject}: {found.summary}", found.evidence, found.fix))
        if load or app.state == "running":
            places.append(_place(app, load or Load(), evidence, leads))
    return _verdict(app, tuple(places), tuple({each.summary: each for each in findings}.values()))


def _verdict(app: App, models: tuple[ModelPlace, ...], findings: tuple[Finding, ...]) -> AppVerdict:
    return AppVerdict(
        pid=app.pid,
        engine=app.engine,
        version=app.version,
        program=app.program,
        service=app.service,
        container=app.container,
        state="unseen" if app.unseen else app.state,
        vram=app.vram,
        models=models,
        findings=findings,
    )


def _unseen(app: App) -> Finding:
    summary = f"{title_of(app)}: Where its model is was not seen, because {app.unseen}."
    own_word = " `ollama ps` gives ollama's own account." if app.engine == "ollama" else ""
    fix = Fix(f"Check it by itself, as its user or with sudo.{own_word}", (f"doctor check --pid {app.pid}",))
    return Finding("engine.unseen", "info", summary, fix=fix)


def _leads(app: App, load: Load | None, evidence: Evidence, target: Target) -> Iterator[Lead]:
    leads = [obstacles.cannot_start(app), obstacles.too_old(app), stale.stale_server(evidence)]
    if app.state != "loading":
        leads += [_why_not_on_gpu(app, load, evidence, target), slowness.slow_build(evidence)]
        leads.append(slowness.too_many_threads(evidence))
    yield from filter(None, leads)


def _why_not_on_gpu(app: App, load: Load | None, evidence: Evidence, target: Target) -> Lead | None:
    if not target.gpus:
        return None
    share, general = placement.cpu_share(evidence.run), fallback.on_cpu(evidence)
    if general and general.advice in ("cpu.on-purpose", "cpu.build"):
        return general
    if share is not None and share < 1:
        return offload.partial_offload(evidence) or _kept_in_ram(load)
    if (forced := app.env.get(ollama.LIBRARY, "")).startswith("cpu") and app.engine == "ollama":
        line = f"{ollama.LIBRARY}={forced}"
        chosen = obstacles.lead("engine.cpu-fallback", f"{line} makes ollama use the CPU, as asked.", "", line)
        return replace(without(chosen, line), severity="info")
    cause = obstacles.foreseen(app, evidence, target) or obstacles.torch_unused(app) or _kept_in_ram(load)
    if general and general.id != "device.hidden" and not (general.advice or "").startswith("partial."):
        general = obstacles.unopened(app, target) or general
    cause = cause or general
    if cause and cause.id == "device.hidden" and any(app.env[name].lower() in _CPU_ON_PURPOSE for name in cause.env):
        return replace(cause, severity="info", summary=f"{cause.summary} That value is a way to ask for the CPU.")
    return cause


def _kept_in_ram(load: Load | None) -> Lead | None:
    """Settings that leave every layer on the GPU, and still make each token wait for RAM."""
    spelled = load.spelled if load else {}
    for setting, what in (("cache_on_gpu", "the context's cache"), ("offload", "part of the weights")):
        if (flag := spelled.get(setting)) and not flag.endswith((" 0", "=0")):
            summary = f"{flag} keeps {what} in RAM, which slows every token."
            return without(obstacles.lead("engine.partial-offload", summary, "", f"it was started with {flag}"), flag)
    return None


def _place(app: App, load: Load, evidence: Evidence, leads: list[Lead]) -> ModelPlace:
    run, share = evidence.run, placement.cpu_share(evidence.run)
    place: Place = "unknown"
    if share == 1 or app.gpu_open is False or app.build.backends == () or any(e.id == "device.hidden" for e in leads):
        place = "cpu"
    elif any(lead.id == "engine.partial-offload" for lead in leads):
        place = "split"
    elif share == 0:
        place = "gpu"
    elif app.engine in ON_TORCH and app.vram:
        return ModelPlace(name=load.name, place="gpu", words="using the GPU")
    words = _WORDS[place]
    if place == "split" and run.layers:
        words = f"{run.layers.value.on_gpu} of {run.layers.value.total} layers on the GPU"
    elif place == "split" and share == 0 and not run.experts_on_cpu and "cache_on_gpu" in load.spelled:
        words = "on the GPU, with its cache in RAM"
    elif place == "cpu" and not evidence.gpus:
        words += ", since there is no GPU for it"
    witness = run.cpu_share or run.layers
    return ModelPlace(
        name=load.name, place=place, words=words, context=load.context, witness=witness.source.text if witness else None
    )
