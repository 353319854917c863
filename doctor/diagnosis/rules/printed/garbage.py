"""What garbage most often comes from: the back end that computed it, and the option that was on."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from doctor.diagnosis.rules import fallback, likeliest, offload, placement, usual
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Fact, Flaw, Option
from doctor.evidence.signs import Depth, Spoiler
from doctor.evidence.source import Source

_GARBAGE = Lead("engine.wrong-result", Depth.CRASH, "possible", "", rivals=("model.corrupt", "kernel.wrong-result"))
_OPTIONS: dict[Option, str] = {
    "cache-in-ram": "with the context's cache kept in RAM",
    "quantised-cache": "with a quantised cache",
    "speculation": "with speculative decoding",
    "quantised-weights": "in this quantisation",
    "flash-attention": "with flash attention",
    "float16": "in float16, which overflows",
}
"""The rarer an option is, the more it is suspected."""
_RUNS_ON: dict[Flaw, str] = {
    "template": "The answer runs on past the marks of its chat template: the template or the stop tokens are wrong.",
    "loop": "The answer repeats a sentence, most often because of the template, the sampling or a full context.",
}
_SPLIT_BY_LAYER = ("llama.cpp", "ollama", "lm-studio", "koboldcpp", "llama-cpp-python")
_BECAUSE = "The output is garbage, most often because "
_GUESSED_FROM = ("last-resort", "long-request")
_UNPARSED = "The model's thinking and its channels' marks land in the answer: the server does not parse this format."
_MISCOMPILING_CUDA = (13, 2)
_NO_IQ_WEIGHTS = re.compile(r"Q[5-8]_|F16|F32|(?<!I)(?<!UD-)Q4_", re.I)  # Unsloth's UD files mix in lower types
_SPOILT: dict[Spoiler, tuple[str, str]] = {
    "template": ("the model does not get its own chat template", "garbage.untemplated"),
    "context": ("the text outran the context, and part of it was dropped", "garbage.overrun"),
    "rope": ("a flag replaces the model's own RoPE base", "garbage.rope"),
}


def traced(leads: Sequence[Lead], evidence: Evidence) -> list[Lead]:
    """The leads, with a suspect in place of each that says only that the output is garbage."""
    seen = [each.sources for each in evidence.signs if each.sign.topic in ("garbage", "called-garbage")]
    plain = [lead for lead in leads if lead.sources in seen and _is_open(lead, evidence)]
    others = [lead for lead in leads if lead not in plain]
    flaw = evidence.run.flaw
    if flaw and flaw.value in _RUNS_ON:
        others.append(
            replace(_GARBAGE, summary=_RUNS_ON[flaw.value], sources=cite(flaw), rivals=(), advice="garbage.loop")
        )
    elif flaw and flaw.value == "channels":
        others.append(replace(_GARBAGE, summary=_UNPARSED, sources=cite(flaw), rivals=(), advice="garbage.channels"))
    elif flaw and not seen:
        plain = [replace(_GARBAGE, sources=cite(flaw))]
    elif not leads and (guess := _from_a_chat(evidence)):
        return [guess]
    return [*(_before_a_fault(_suspect(lead.sources, evidence), others) for lead in plain), *others]


def _from_a_chat(evidence: Evidence) -> Lead | None:
    """Fluent nonsense cannot be told by its shape. But a reply without a speed is most often pasted for its words."""
    run, reply = evidence.run, evidence.shown("reply")
    if not reply or run.app not in _SPLIT_BY_LAYER or run.timed or run.cpu_share or evidence.suspects:
        return None
    if any(each.sign.topic in _GUESSED_FROM for each in evidence.signs):
        return None
    if fallback.on_cpu(evidence) or offload.partial_offload(evidence):
        return None
    lead = _suspect(reply, evidence)
    if (imported := evidence.shown("imported")) and not evidence.shown("template-found"):
        why = "the imported model lacks its chat template."
        lead = replace(_GARBAGE, sources=(*reply, *imported), advice="garbage.untemplated")
    else:
        why = lead.summary.removeprefix(_BECAUSE)
    summary = f"No failure is in this log. If the model's answer is wrong, that is most often because {why}"
    return replace(lead, depth=Depth.NOISE, summary=summary, rivals=(), severity="info")


def _is_open(lead: Lead, evidence: Evidence) -> bool:
    """Several GPUs are the suspect only for want of another. vLLM tests its copies between them."""
    if lead.advice == "garbage.gpus":
        return evidence.run.app == "vllm" or bool(_option(evidence))
    return lead.id == _GARBAGE.id and lead.advice is None


def _option(evidence: Evidence) -> Fact[Option] | None:
    """Flash attention is on in most runs, so beside several GPUs it says little."""
    names = (name for name in _OPTIONS if name != "flash-attention" or (evidence.gpu_count or 0) < 2)
    return next(filter(None, map(evidence.run.option, names)), None)


def _suspect(shown: tuple[Source, ...], evidence: Evidence) -> Lead:
    run, lead = evidence.run, replace(_GARBAGE, sources=shown)

    def because(why: str, advice: str | None, *sources: Source) -> Lead:
        summary = f"{_BECAUSE}{why}."
        return replace(lead, summary=summary, advice=advice, sources=(*shown, *sources))

    for each in evidence.signs:
        if each.sign.spoils:
            return because(*_SPOILT[each.sign.spoils], each.sources[0])
    backend, sources = usual.backend(evidence)
    # A back end reads prompts on the GPU even where it is given no layer.
    none_asked = run.layers_asked and not run.layers_asked.value and not backend
    if (placement.cpu_share(run) == 1 or none_asked) and not run.has_backend:
        return because("this version computes this model wrongly, or the model's file is bad", "garbage.on-cpu")
    if backend in ("CUDA", "") and (toolkit := _miscompiling(evidence)):
        why = "it was built with CUDA 13.2, whose compiler breaks the code for IQ2 and IQ3 weights"
        return because(why, "garbage.miscompiled", toolkit)
    spread = run.option("several-gpus")
    if spread and (run.app == "pytorch" or (run.app in _SPLIT_BY_LAYER and not _option(evidence))):
        found = because("copies between its GPUs are corrupted, or the engine has a bug", "garbage.gpus", spread.source)
        return replace(found, id="gpu.p2p", rivals=(lead.id, "model.corrupt"))
    intel = evidence.shown("intel-mac")
    if backend == "Metal" and (intel or evidence.vendor in ("amd", "intel")):
        return because("the Metal back end computes wrongly on an Intel Mac", "garbage.intel-mac", *sources, *intel)
    if backend.startswith("ROCm") and evidence.shown("rocm") and (chip := likeliest.unserved_chip(evidence)):
        why = f"ROCm does not serve this Radeon ({chip.value.arch}), and the code that it runs there computes wrongly"
        return because(why, "garbage.unserved", chip.source)
    why = f"this version's {backend} back end computes" if backend else "this version of the engine computes"
    why += " this model wrongly" + (" on a Jetson" if evidence.machine.host.jetson else "")
    if option := _option(evidence):
        return because(f"{why} {_OPTIONS[option.value]}", f"garbage.{option.value}", *sources, option.source)
    return because(why if backend else f"{why}, as a rule in its code for the GPU", None, *sources)


def _miscompiling(evidence: Evidence) -> Source | None:
    """The toolkit's line, for an engine that people build themselves and a model that may hold such weights."""
    run, toolkit = evidence.run, evidence.toolkit
    if not toolkit or toolkit.value != _MISCOMPILING_CUDA or run.app not in ("llama.cpp", "llama-cpp-python"):
        return None
    return None if run.model and _NO_IQ_WEIGHTS.search(run.model.value) else toolkit.source


def _before_a_fault(garbage: Lead, others: Sequence[Lead]) -> Lead:
    """Code that computes wrongly also strays in the GPU's memory, so a fault after garbage is not the driver's."""
    for fault in others:
        if fault.id == "driver.crash" and fault.sources and fault.sources[0].line > garbage.sources[0].line:
            summary = f"{garbage.summary} The GPU's fault comes after it."
            sources = (*garbage.sources, fault.sources[0])
            return replace(garbage, depth=Depth.CAUSE, summary=summary, sources=sources, rivals=(fault.id,))
    return garbage
