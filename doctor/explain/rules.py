"""From matching lines and facts to leads: each sign as the facts weigh it, then what only the facts show."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from doctor.explain import builds, harmless, machine, stacks
from doctor.explain.advisories import match
from doctor.explain.facts import Facts
from doctor.explain.leads import Depth, Lead
from doctor.explain.machine import lines
from doctor.explain.patterns import literal, says
from doctor.explain.scan import Hit, Log
from doctor.explain.signs import SIGNS, Sign
from feed.advisories import Advisory
from feed.findings import FindingId, Fix

_REFUSAL = (
    r"no (?:\w+ )?(?:engine |prebuilt |cuda )?(?:package|build|binary)s? (?:for|fits|match|support|available|found)"
    r"|unsupported (?:GPU|card)|\b(?:GPU|card)\b.*\b(?:not supported|unsupported|refused)|only has kernels for"
)
_NOISE = r"(?-i:!{24}|G{24})"
_GARBLED = r"gibberish|garbled|garbage (?:output|text|tokens)|(?:outputs?|produces|generates) (?:garbage|nonsense)"
_COLLECTIVE = r"NCCL INFO|is using nccl==|NCCL_P2P_DISABLE"
_STUCK = r"\bhangs\b|\bhanging|\bstuck\b|\bdeadlocks\b|No available shared memory broadcast block"
_JIT_ENTRY = r"__cuda_CallJitEntryPoint"
_CPU_BUFFER = r"\bCPU\w* (?:model )?buffer size"
_OFFLOADED = r"offloaded [1-9]\d*/|load_backend: loaded (?:CUDA|ROCm|Vulkan)|ggml_cuda_init: found"
_MODEL_FAILED = r"(?:failed|unable) to load model"
PATTERNS = (_MODEL_FAILED, _CPU_BUFFER, _OFFLOADED, _REFUSAL, _NOISE, _GARBLED, _COLLECTIVE, _STUCK, _JIT_ENTRY)

_TOPICS: dict[str | None, Callable[[Lead, Facts], Lead]] = {
    "no-device": machine.no_device,
    "no-driver": machine.no_driver,
    "insufficient": machine.insufficient,
    "unknown": machine.unknown,
    "fault": machine.fault,
    "no-image": builds.no_image,
    "ptx": builds.ptx,
    "target": builds.target,
}


def leads(log: Log, facts: Facts, advisories: Sequence[Advisory], ending: Lead | None) -> list[Lead]:
    """`ending` is what the process's exit status says, where it is known."""
    found = [_weigh(sign, lead, log, facts) for sign in SIGNS if (lead := _sighted(sign, log))]
    if ending:
        found.append(_crash(ending, log, facts) if ending.id == "engine.bug" else ending)
    found += _silent_faults(log, facts, failed=any(lead.error for lead in found))
    if any(lead.id in ("device.hidden", "driver.uvm", "engine.cpu-fallback") and lead.error for lead in found):
        found += filter(None, [machine.mismatched_libraries(facts)])
    crash = next((lead for lead in found if lead.id in ("engine.bug", "engine.failed")), None)
    return [*found, *_known_bugs(log, facts, advisories, crash)]


def _sighted(sign: Sign, log: Log) -> Lead | None:
    optional = sign.id == "loader.missing-library"
    hits = [
        hit
        for hit in log[sign.pattern]
        if not (sign.unless and says(sign.unless, hit.context)) and not harmless.excuse(hit, log, optional=optional)
    ]
    if not hits:
        return None
    fix = Fix(sign.fix) if sign.fix else None
    summary = sign.summary.replace("{}", hits[0].value[:80])
    lead = Lead(sign.id, sign.depth, sign.confidence, summary, tuple(hits[:3]), sign.rivals, fix, sign.blame)
    if (optional or sign.topic == "no-driver") and all(says(r"\bwarn|\x20[WI]\x20|debug", hit.text) for hit in hits):
        # The program went on without it, so a later failure has a better claim.
        return replace(lead, depth=max(lead.depth, Depth.SYMPTOM), confidence="likely")
    return lead


def _weigh(sign: Sign, lead: Lead, log: Log, facts: Facts) -> Lead:
    if sign.id == "engine.cpu-fallback" and not sign.blame and (hiding := machine.hidden(lead, facts)):
        return hiding
    if sign.id == "engine.bug" and sign.depth == Depth.AFTERMATH and log[_MODEL_FAILED]:
        # A wrapper that trips over the model it did not get says nothing about why there is none.
        summary = "The model did not load, but I cannot tell why from this log."
        return Lead("engine.failed", lead.depth, "possible", summary, (*log[_MODEL_FAILED][:1], *lead.hits[:1]))
    if sign.depth == Depth.AFTERMATH and any(0 < hit.line - lead.hits[-1].line < 50 for hit in log[harmless.SERVING]):
        return replace(lead, summary="Something failed, but the program went on to serve.", error=False)
    match sign.topic:
        case "crash":
            return _crash(lead, log, facts)
        case "kfd" if facts.container:
            return replace(lead, id="container.no-gpu", rivals=("driver.not-loaded",))
        case "magic":
            return _magic(lead)
        case "cpu":
            # The CPU is the right place on a machine without a GPU, or when the user asked for it.
            has_gpu = facts.gpus or facts.smi or facts.driver or facts.libraries
            if has_gpu and not says("offloaded 0/", lead.hits[0].text):
                return replace(lead, confidence="likely", hits=(*lead.hits, *lines(facts.driver, *facts.gpus[:1])))
            return replace(lead, error=False)
    return _TOPICS[sign.topic](lead, facts) if sign.topic in _TOPICS else lead


def _magic(lead: Lead) -> Lead:
    """The first four bytes, which the loader prints as letters or as a little-endian number."""
    text = lead.hits[0].text
    for pattern, what in (
        ("<!DO|<htm|4f44213c|6f64213c|6d74683c", "a web page"),
        (r"\Wvers\W|73726576", "a Git LFS pointer"),
    ):
        if says(pattern, text):
            return replace(lead, confidence="certain", summary=f"The model file is {what}, not a model.", rivals=())
    if says("tjgg|lmgg|fmgg|67676a74|67676d6c|67676d66|46554747", text):
        summary = "The model and the engine are from different sides of the change from GGML's old format to GGUF."
        return Lead("model.unsupported", lead.depth, "likely", summary, lead.hits)
    return lead


def _crash(lead: Lead, log: Log, facts: Facts) -> Lead:
    fault = facts.fault
    if fault and fault.owner == "jit":
        return machine.jit_crash(lead, facts, fault.frame)
    if not fault and lead.id == "engine.bug" and (log[_JIT_ENTRY] or machine.foreign_jit(facts)):
        return machine.jit_crash(lead, facts, next(iter(log[_JIT_ENTRY]), None))
    if fault and fault.owner == "driver":
        if log[_JIT_ENTRY] or machine.foreign_jit(facts):
            return machine.jit_crash(lead, facts, fault.frame)
        hits = (*lead.hits, fault.frame)
        if library := machine.linux_driver_in_wsl(facts):
            summary = f"The crash is inside the driver, and {library.path} belongs to a Linux driver, not to WSL2's."
            return Lead("wsl.linux-driver", Depth.ERROR, "likely", summary, (*hits, library.hit), ("driver.crash",))
        summary = "The faulting thread was inside the GPU driver."
        return Lead("driver.crash", Depth.SYMPTOM, "likely", summary, hits, ("engine.bug",))
    if lead.id != "engine.bug":
        return lead
    if fault:
        summary = "The faulting thread was in the program's own code, not in the GPU driver."
        return replace(lead, confidence="likely", summary=summary, hits=(*lead.hits, fault.frame))
    rivals: tuple[FindingId, ...] = ("wsl.linux-driver",) if facts.wsl else ("driver.crash",) if facts.gpus else ()
    summary = "The program crashed, and without a backtrace I cannot tell where. Nothing here points to the machine."
    return replace(lead, summary=summary, rivals=(*rivals, "model.corrupt"))


def _silent_faults(log: Log, facts: Facts, *, failed: bool) -> Iterator[Lead]:
    """Faults for which no program prints an error."""
    if (
        log[_REFUSAL]
        and not (log[harmless.GPU_BUFFER] or log[harmless.FINISHED])
        and (refusal := builds.refusal(log[_REFUSAL][0], facts))
    ):
        yield refusal
    elif (missing := builds.uncovered(facts)) and (failed or not log[harmless.FINISHED]):
        yield replace(missing, depth=Depth.SYMPTOM)
    if facts.fault and facts.fault.owner == "jit":
        yield machine.jit_crash(Lead("engine.bug", Depth.CRASH, "possible", ""), facts, facts.fault.frame)

    elif facts.fault and len(facts.fault.stack) > 1 and not failed:
        # A backtrace with no signal beside it may be of a hang.
        blamed = _crash(Lead("engine.bug", Depth.CRASH, "possible", ""), log, facts)
        yield replace(blamed, confidence="possible")

    on_gpu = log[harmless.GPU_BUFFER] or log[_OFFLOADED]
    if facts.gpus and log[_CPU_BUFFER] and log[harmless.FINISHED] and not on_gpu:
        summary = "The machine has a GPU, but the engine loaded no back end for it and put the model in RAM."
        hits: tuple[Hit, ...] = (facts.gpus[0].hit, log[_CPU_BUFFER][0])
        yield Lead("engine.cpu-fallback", Depth.CRASH, "likely", summary, hits, ("loader.missing-library",))

    several = (facts.gpu_count or 0) > 1
    forced = facts.variables.get("GGML_CUDA_P2P")
    if facts.engine and (garbled := tuple((log[_NOISE] or log[_GARBLED])[:1])):
        if forced:
            summary = "The output is garbage with peer-to-peer copies forced on, which some boards corrupt silently."
            yield Lead("gpu.p2p", Depth.ERROR, "likely", summary, (*garbled, forced.hit))
        elif several:
            summary = "The output is garbage on several GPUs, as when copies between them are corrupted."
            yield Lead("gpu.p2p", Depth.CRASH, "possible", summary, garbled, ("engine.bug", "model.corrupt"))
        elif not log[_NOISE] or not log[harmless.FINISHED] or facts.gpus:
            rivals: tuple[FindingId, ...] = ("model.corrupt", "kernel.wrong-result")
            yield Lead("engine.bug", Depth.CRASH, "possible", "The output is garbage.", garbled, rivals)

    if log[_COLLECTIVE] and log.ending and not failed:
        last = next((hit for hit in reversed(log.ending) if says(rf"%\||{_COLLECTIVE}", hit.text)), log.ending[-1])
        stopped = says(r"\b0%\||NCCL INFO|using nccl", last.text) and not says("COMPLETE", last.text)
        if log[_STUCK] or (stopped and all(hit.line < log[_COLLECTIVE][-1].line for hit in log[harmless.FINISHED])):
            summary = (
                "The log stops while several GPUs wait for each other. If it hung there, their link is the suspect."
            )
            hits = (*log[_COLLECTIVE][-1:], *log[_STUCK][:1], last)
            yield Lead("gpu.p2p", Depth.CRASH, "possible", summary, hits, ("engine.bug",))


def symptom_patterns(advisories: Sequence[Advisory]) -> list[str]:
    return [literal(words) for advisory in advisories for words in advisory.symptoms if len(words.strip()) > 3]


def _known_bugs(log: Log, facts: Facts, advisories: Sequence[Advisory], crash: Lead | None) -> Iterator[Lead]:
    for advisory in advisories:
        symptoms = [hit for pattern in symptom_patterns([advisory]) for hit in log[pattern] if _at_fault(hit, facts)]
        for run in facts.runs:
            known = match(advisory, run.value)
            if not known or not (known.complete or (symptoms and crash and facts.engine)):
                continue
            sizes = facts.sizes if known.largest_context else ()
            hits = (*symptoms[:1], *(crash.hits[:1] if crash else ()), run.hit, *sizes)
            lead = Lead(
                "engine.bug", Depth.CRASH, "possible", advisory.summary, hits, (), known.fix, advisory=advisory.link
            )
            if not crash:
                yield replace(lead, error=False)
            elif symptoms:
                summary = f"{advisory.summary} The machine is not at fault."
                yield replace(
                    lead, depth=Depth.ERROR, confidence="certain" if known.complete else "likely", summary=summary
                )
            else:
                yield replace(lead, depth=Depth.SYMPTOM, confidence="likely")


def _at_fault(hit: Hit, facts: Facts) -> bool:
    """A function's name counts only in the faulting thread."""
    if not facts.fault or not says(stacks.FRAME, hit.text):
        return True
    return any(frame.line == hit.line for frame in facts.fault.stack)
