"""Why a run is most often slow or on the CPU, and on which back end, for a log that does not say."""

from itertools import pairwise

from msgspec.structs import replace

from doctor.diagnosis.rules import likeliest
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.diagnosis.rules.likeliest import PLAIN_INSTALL
from doctor.diagnosis.rules.oversize import nearly_fills, too_large
from doctor.evidence.known import App, Evidence
from doctor.evidence.source import Source

MOST_LAYERS = 80  # few models have more
_BACKENDS = {"vulkan": "Vulkan", "sycl": "SYCL", "opencl": "OpenCL", "hip": "ROCm", "metal": "Metal", "cuda": "CUDA"}
_USUAL_BACKENDS = {"nvidia": "CUDA", "amd": "ROCm or Vulkan", "apple": "Metal", "intel": "SYCL or Vulkan"}
_LESS_TUNED = ("Vulkan", "SYCL", "OpenCL")
_PLACE_BY_THEMSELVES = ("ollama", "lm-studio")
_CACHE_FLAGS = {"-ctk": "k", "--cache-type-k": "k", "-ctv": "v", "--cache-type-v": "v"}
_MAY_ASK_FOR_ALL = ("slow.pace", "slow.unplaced", "slow.timed")
_ON_CPU: dict[App | None, str] = {
    "ollama": "its libraries for the GPU are missing or do not load, or the model does not fit",
    "llama.cpp": "the build has no back end for the GPU, or too few layers are asked for",
    "koboldcpp": "no back end for the GPU is chosen, or too few layers are asked for",
    "lm-studio": "the CPU's runtime is selected, or the GPU's does not start, or the model does not fit",
    "llama-cpp-python": f"{PLAIN_INSTALL}, or `n_gpu_layers` is unset",
    "pytorch": "PyTorch's build for the CPU was installed, or the model was not moved to the GPU",
    None: "its PyTorch or its engine is a build for the CPU",
}


def on_cpu(lead: Lead, evidence: Evidence) -> Lead:
    """`lead`, which says that some or all of the model is on the CPU, with the reason."""
    run = evidence.run
    if part := unfitted(lead, evidence):
        return part
    if left_out := likeliest.integrated_left_out(evidence):
        return likeliest.added(lead, left_out)
    if (full := evidence.shown("gpu-full")) and run.app not in ("pytorch", "vllm", None):
        lead = replace(lead.citing(*full), id="engine.partial-offload", advice="slow.overfull")
        return _adding(lead, "the model and its context do not fit: the GPU's memory is full")
    name, shown = backend(evidence)
    if name == "Vulkan" and evidence.vendor == "nvidia":
        lead = replace(lead.citing(*shown), id="engine.slow-build", advice="slow.backend")
        return _adding(lead, "the cause is Vulkan, which is slower than CUDA on this card, or the model does not fit")
    if run.app == "ollama" and evidence.machine.host.container and not (run.has_backend or run.gpu_listed):
        return _adding(lead, "the container was not given the GPU or has lost it, or the model does not fit")
    if run.app == "ollama" and evidence.vendor == "apple":
        return _adding(lead, "the model and its context overfill the memory that the Mac gives its GPU")
    if run.has_backend or run.gpu_listed:
        few = "" if run.layers_asked or run.app == "ollama" else ", or too few layers are asked for"
        return _adding(lead, f"the model and its context do not fit in the GPU's memory{few}")
    if run.app == "llama-cpp-python" and run.layers_asked and evidence.system == "macos":
        return _adding(lead, "the model overfills the Mac's memory, or the build lacks Metal, as under an x86 Python")
    if run.app == "llama-cpp-python" and run.layers_asked:
        return _adding(lead, PLAIN_INSTALL)
    if run.app == "llama.cpp" and run.layers_asked:
        return _adding(lead, "the build has no back end for the GPU, or the model and its context do not fit")
    if run.app == "llama.cpp" and _lists_a_gpu(evidence):
        return _adding(lead, "too few layers are asked for, or the model and its context do not fit")
    return _adding(lead, _ON_CPU.get(run.app))


def _lists_a_gpu(evidence: Evidence) -> bool:
    return any("compute capability" in gpu.source.text for gpu in evidence.gpus)


def unfitted(lead: Lead, evidence: Evidence) -> Lead | None:
    """The model's name or the settings show that the GPU cannot have all of it, or the GPU is a phone's."""
    run, part = evidence.run, replace(lead, id="engine.partial-offload")
    if phone := _on_a_phone(lead, evidence):
        return phone
    if run.experts_on_cpu:
        summary = f"{lead.summary} Its settings keep some weights, such as a model's experts, on the CPU."
        return replace(part, summary=summary, sources=(*lead.sources, run.experts_on_cpu.source))
    if oversized := too_large(part, evidence):
        return replace(oversized, advice="slow.too-large") if lead.advice in _MAY_ASK_FOR_ALL else oversized
    if mixed := _mixed_cache(evidence):
        part = replace(part.citing(mixed), advice="slow.attention")
        why = "With one type for the cache's K and another for its V, many builds compute attention on the CPU."
        return replace(part, summary=f"{part.summary} {why}")
    if (cache := run.option("quantised-cache")) and (model := evidence.shown("odd-attention")):
        part = replace(part.citing(cache.source, *model), advice="slow.attention")
        why = "With a quantised cache, many builds compute the attention of Gemma 3 and gpt-oss on the CPU."
        return replace(part, summary=f"{part.summary} {why}")
    if run.app in _PLACE_BY_THEMSELVES and (tight := nearly_fills(part, evidence)):
        return tight
    asked = run.layers_asked if run.app in ("llama.cpp", "koboldcpp") and evidence.system != "macos" else None
    if asked and 0 < asked.value < MOST_LAYERS:
        part = replace(part, sources=(*lead.sources, asked.source))
        return _adding(part, f"the model has more layers than the {asked.value} asked for, or these overfill the GPU")
    return None


def _on_a_phone(lead: Lead, evidence: Evidence) -> Lead | None:
    if not (gpu := evidence.shown("phone-gpu")) or not evidence.run.has_backend:
        return None
    summary = "The model is meant for a phone's GPU or its like. If it is slow, most often the CPU would be faster."
    return replace(lead.citing(*gpu), id="engine.slow-build", summary=summary, advice="slow.phone")


def _mixed_cache(evidence: Evidence) -> Source | None:
    """The command that gives the cache's keys one type and its values another, for CUDA or ROCm."""
    for command in evidence.run.commands if backend(evidence)[0] in ("CUDA", "ROCm") else ():
        types = {_CACHE_FLAGS[flag]: value for flag, value in pairwise(command.value) if flag in _CACHE_FLAGS}
        if types.get("v", "f16") not in ("f16", types.get("k")):
            return command.source
    return None


def slow_backend(lead: Lead, evidence: Evidence) -> Lead | None:
    """For a low speed with all layers meant for a back end whose code is less tuned than CUDA's and Metal's."""
    run, (name, sources) = evidence.run, backend(evidence)
    asked = run.layers_asked and not 0 <= run.layers_asked.value < MOST_LAYERS
    benchmark = not run.layers_asked and any(command.value[0] == "llama-bench" for command in run.commands)
    if name not in _LESS_TUNED or not run.has_backend or not (asked or benchmark) or too_large(lead, evidence):
        return None
    summary = (
        f"All layers are meant for the {name} back end. If that is slow, most often its code suits this GPU, model "
        "or quantisation badly, or the GPU's memory overflows."
    )
    sources = (*lead.sources, *sources)
    return replace(lead, id="engine.slow-build", summary=summary, sources=sources, advice="slow.backend")


def backend(evidence: Evidence) -> tuple[str, tuple[Source, ...]]:
    """Of several that are loaded, the one that is least often right."""
    run = evidence.run
    if shown := (run.backends_loaded if run.has_backend else run.backends_named):
        return next((words for name, words in _BACKENDS.items() if name in shown.value), ""), cite(shown)
    if evidence.system == "macos" and not evidence.machine.host.container:
        return "Metal", cite(*evidence.gpus[:1])
    if evidence.vendor == "amd" and run.app in ("pytorch", "vllm"):
        return "ROCm", cite(*evidence.gpus[:1])
    return _USUAL_BACKENDS.get(evidence.vendor or "", ""), cite(*evidence.gpus[:1])


def _adding(lead: Lead, reason: str | None) -> Lead:
    return replace(lead, summary=f"{lead.summary} As a rule {reason}.") if reason else lead
