"""What a log shows of the program: which app it is, how it was started, and what its build holds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

from doctor.evidence.known import App, Fact, Option, Run, Stage
from doctor.evidence.log import answers, harmless, prose, starts
from doctor.evidence.log.machine import version_in
from doctor.evidence.log.marks import CARD, OWN_GRAPHICS
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import QUOTA, Hit, Log
from doctor.evidence.log.tables import cues
from doctor.evidence.signs import Product, Sighting
from feed.base.failures import BadInput
from feed.hardware.spellings import parse_archs

_OLLAMA = (
    r"source=\w+\.go:|(?-i:llama runner|model runner)"
    r"|ollama(?:\[\d|\.service|\x20(?:run|serve|pull|create|version|ps)\b)"
    r"|ollama[/\\]+(?:[^mb./\\]|m[^o]|b[^l])"  # a path, but not to its models
    r"|pull(?:ing)? (?:model )?manifest|PROCESSOR (?:CONTEXT )?UNTIL|% CPU/GPU|(?-i:\bOLLAMA_[A-Z])"
    r"|inference compute|layers\.offload=|\b(?:gpu|routes|llama|sched|llm)\.go:\d|no compatible GPUs were"
    r"|[0-9a-f]{12} [\d.]+ [GM]B 100% [CG]PU|\[GIN\].*/api/(?:chat|generate)"
    r"|\beval rate:|KvSize:\d|memory\.required\.|runner\.vram=|Dynamic LLM libraries|msg=system\x20CPU"
    r"|\bnum_ctx\b|size_vram"
    r"|POST predict:|do (?:embedding|load) request|ollama\._types"
    # Lemonade's words are the same, but for a colon after "exit code".
    r"|llama-server process (?:has terminated(?::|<EOL>|\x22| with exit code\x20-?\d)|no longer)"
    r"|error was encountered while running the model|unexpected server status: llm"
    r"|requires more system memory|verifying sha256 digest|ResponseError: .*\(status code:|port=11434"
    r"|failure during (?:llama-server )?GPU discovery|GPU discovery watchdog|not in compiled architectures"
)
# Other engines are given ollama's models and its port too.
_OLLAMAS_MODELS = r"ollama[/\\]|blobs[/\\]+sha256"
_OLLAMAS_PORT = r":11434"
_SERVER_START = r"\b(?:main|llama_server): (?:server is )?listening on http|\(APIServer pid=\d"
_LLAMA_PROGRAM = r"\bllama-(?:server|cli)(?:\.exe)?\x20+-|\bsrv\x20+\w+:\x20|\bmain: (?:load|exiting|error|build)"
_VLLM = (
    r"vllm(?:[/\\.]\w|\x20serve|\x20import)|gpu.memory.utilization|EngineCore|max.model.len|VllmWorker|AsyncEngineDead"
    r"|\d\d:\d\d:\d\d\x20\[?\w+\.py:\d+\]|Model architectures \[.*not supported for now"
    r"|Failed to infer device type|Device string must not be empty"
)
_GGML = (
    r"ggml|llama[-_.](?:cpp|server|cli|perplexity|model|bench|context)|llama_(?:load|new|init|kv|print)|llm_load_"
    r"|load_tensors:|perplexity:|llamafile|\bBLAS = [01]\b|\| (?:tg|pp) ?\d+ \|"
    r"|sched_reserve:|common_(?:params_fit|memory_breakdown)|llama_default_buffer_type"
)
_KOBOLDCPP = (
    r"koboldcpp|KCPP\x20|Unidentified Model Encountered|CtxLimit: \d|Auto Recommended|\dms/T\b|Processing Prompt \[B"
    r"|handle\.load_model|Context Shifting: Erased|Identified as \S+ model: \(ver|\bblasbatchsize=|\bhordekey="
)
_LM_STUDIO = (
    r"\bLM\x20(?:Studio|Runtime)|LMSInternal|lm-?studio[/\\]extensions|Try a different model and/or config"
    r"|Please check settings and try loading|Engine protocol (?:runtime|predict)|LMSCore|survey hardware"
    r"|LlamaV\d::|\blms\x20(?:load|runtime|server)|Num Offload Layers|strict GPU VRAM cap|SurveyResult|\d\x20tok/sec\b"
    r"|The model has crashed|Error in iterating prediction stream|\(Exit code: \w+\)\.|Received request: \w+ to /"
    r"|Error when loading model:|Error rendering prompt with jinja template|lmstudio-llama-"
    r"|llama\.cpp-(?:win|linux|mac)-(?:x86_64|arm64)-[\w-]+@"
    r"|Failed to load the model\n\n"
)
_PYTHON_BINDING = (
    r"llama.cpp.python|llama_cpp(?:_cuda)?[/\\.]|\bLlama\("
    r"|attribute \WLlama\W|for LlamaCpp|\bn_gpu_layers=|<BOL>AVX = \d \||Llama\.generate:|\bLlamaCpp\("
    r"|Available chat formats from metadata:|Using gguf chat template:|(?:Guessed|Using fallback) chat format:"
    r"|llama_supports_gpu_offload(?:\(\))?\W+False"
)
_PYTORCH = (
    r"torch|_impl_cpu_|device_type of|on the meta device|MPS (?:device|backend)|Tried to allocate \d|cuDNN|ATen_"
    r"|incompatible_device_warn|Device set to use|\WPipeline\W object|\bn_gpu: \d|bnb_4bit|device_map|\Winput_ids\W"
    r"|Loading checkpoint shards|sentence.transformers|probability tensor contains|aten/src/ATen|DynamicCache"
    r"|transformers_modules|not implemented for \WHalf|UserWarning: FP16|\Wpin_memory\W argument"
    r"|GPU available: |CUDA available\W+False|auto_gptq"
    r"|(?:from\x20|import\x20|packages[/\\])(?:transformers|bitsandbytes|triton)"
)
# An app comes before the libraries that it is made of, and its own output before a mere mention of it.
_APPS: tuple[tuple[App, str], ...] = (
    ("koboldcpp", _KOBOLDCPP),
    ("lm-studio", _LM_STUDIO),
    ("ollama", _OLLAMA),
    ("ds4", r"\bds4:"),
    ("vllm", _VLLM),
    ("llama-cpp-python", _PYTHON_BINDING),
    ("llama.cpp", _LLAMA_PROGRAM),
    ("ollama", _OLLAMAS_MODELS),
    ("llama.cpp", r"\bllama(?:\.cpp[\s,/]|-(?:server|cli|bench|perplexity))"),
    ("ollama", r"(?:^|\s)ollama(?:[\s,:]|$)"),
    ("llama.cpp", _GGML),
    ("pytorch", _PYTORCH),
    ("ollama", r"ollama"),
    ("vllm", r"vllm"),
    ("lm-studio", r"\.lmstudio|:1234/v1"),
)
_FORKS = {"beellama.cpp": r"beellama", "ik_llama.cpp": r"ik_llama"}
_ENGINES = {"ollama": "ollama", "ds4": "ds4", "vllm": "vllm", "pytorch": None}

_BUILD = r"\b(?:version|build)(?::| =) b?(\d+) \([0-9a-z]+\)|llama-cpp-(\d\d\d\d+)\b|build(?:_info)? : b(\d+)"
_SERVER_VERSION = r"ollama version is (\d[\w.-]*)"
_STARTED_VERSION = r"Listening on \S+ \(version (0\.[1-9][\w.-]*)\)"
_NAMED_VERSION = r"\bollama(?:\x20version\**)?(?::\**)? v?(0\.\d\d?\.\d\d?)\b"
_CLIENT_VERSION = r"client version is (\d[\w.-]*)"
_COMMAND = (
    r"(\bllama-[a-z-]+|[/\\](?:perplexity|main|server))(?:\.exe)?\x22?"
    r"((?:\x20+[\\^`]\n\s*|\x20+)-(?:.*[\\^`]\x20*\n)*.*)"
)
_PROGRAM = r"\b(llama-perplexity)\b|\b(perplexity): (?:calculating|tokenizing|saving)"
_MODEL = r"([\w.-]+\.(?:gguf|bin|safetensors))\b"
_VOCABULARY = r"\bn_vocab = (\d+)|tokenizer\.ggml\.tokens arr\[str,(\d+)\]|\.vocab_size u32 = (\d+)"
_ARCHITECTURE = r"general\.architecture str = (\S+)"
_TORCH = r"torch(?: version|\.__version__|==)?[\s:=-]+v?(\d+\.\d+[\w.]*(?:\+\w[\w.]*)?)|\b(\d\.\d+\.\d+\+cpu)\b"
_NO_TORCH_CUDA = (
    r"CUDA used to build PyTorch : (?:None|Could not collect)|torch\.version\.cuda\W+None"
    r"|py3[\d.]+_cpu_|\x20cpu_(?:mkl|generic)_py"
)
_RUNTIME = (
    r"\+cu(\d\d\d)\b|libcudart\.so\.(\d\d(?:\.\d)?)|cudart64_(\d\d)|cuda_v(\d\d)|used to build PyTorch : (\d\d\.\d)"
    r"|runtime version[\x20:=]+(\d\d?\.\d)\b"
)
_ARCH = r"(?:sm|compute)_\d\d\d?[af]?"
_ARCHS = (
    rf"({_ARCH}(?:[,;'\x22\x20]+{_ARCH})+)"
    r"|(?:ARCHS =|was compiled for:|archs=\x22?\[?) (\d\d\d\d?(?:[,\x20]\d\d\d\d?)*)\b"
)
# Three forms of one line: ollama's, llama.cpp's, and its old one, which also lists what is off.
_FEATURES = (
    r"(msg=system\x20CPU\..*)|(\bCPU\x20:\x20[A-Z_0-9]+\x20=\x201.*)"
    r"|(\bAVX\x20=\x20\d\x20\|.*\b(?:SSE3|NEON\x20=\x20\d).*)"
)
_FEATURE_NAMES = {"SSE3": "pni", "AVX": "avx", "AVX2": "avx2", "NEON": "asimd"}
_GPU_BACKEND = (
    r"loaded (CUDA|ROCm|HIP|Vulkan|SYCL|Metal|MTL|OpenCL) backend|\b(CUDA|ROCm|Metal|MTL|SYCL)(?:\.0\.|\x20:\x20[A-Z])"
    r"|ggml_(cuda|vulkan|sycl|opencl)\w*: (?:found|select|using)|ggml_init_(cublas): found|ggml_(metal)_\w*init"
    r"|(?:using device |-\x20)(CUDA|ROCm|Vulkan|SYCL|Metal|MTL)\d*\x20|using (CUDA|ROCm) for GPU|library=(Vulkan|Metal)"
    r"|koboldcpp_(cublas|hipblas|vulkan|clblast)|registered backend (CUDA|ROCm|Vulkan|SYCL|Metal|MTL|OpenCL)"
    r"|\b(Vulkan)\d (?:model|KV|compute) buffer size|device=(Vulkan)\d|ggml_(vulkan): 0 ="
    r"|\| (CUDA|ROCm|Vulkan|SYCL|Metal|MTL|OpenCL)[\w,]*\x20+\|\x20+-?\d"
)
_BACKEND_NAMED = (
    r"GGML backends\W*(CUDA|HIP|Vulkan|SYCL|Metal|OpenCL)|--use(cublas|cuda|vulkan|clblast)"
    r"|(?:--device|\x20-dev)\x20(CUDA|ROCm|Vulkan|SYCL)\d|OLLAMA_(VULKAN)[=:]\x22?[1t]"
    r"|-D(?:GGML|LLAMA)_(CUDA|CUBLAS|HIP|VULKAN|SYCL|METAL)\w*=(?:on|1)"
    r"|(?:\b(?:server|full|light)|-bin-(?:win|ubuntu))-(cuda|vulkan|rocm|hip|sycl)"
)
# As a report lists it among the machine's facts.
_BACKEND_LISTED = r"(?:,|\bback.?end:)\x20(Vulkan|SYCL|OpenCL|ROCm)(?:,\x20|<EOL>)"
_ANY_BACKEND = re.compile(r"CUDA|Vulkan|SYCL|OpenCL|ROCm|Metal", re.I)
_BACKEND_NAMES = {"rocm": "hip", "hipblas": "hip", "cublas": "cuda", "mtl": "metal", "clblast": "opencl"}
_CPU_BACKEND = (
    r"loaded CPU backend|cmd=.*runners[/\\]+cpu|library: koboldcpp_(?:default|openblas|noavx2|failsafe)"
    r"|\| (?:CPU|BLAS)\x20+\|\x20+\d+|registered backend CPU"
    r"|llama\.cpp-(?:win|linux)-x86_64-avx2@[\d.]+\x20+\xe2\x9c\x93"
    r"|device_info:<EOL>\n.*-\x20CPU\x20+:\x20"
)
_DISCOVERED = r"inference compute.*library=(?:CUDA|ROCm)"
_NO_LAYER_PLANNED = r"(?:offload to |msg=offload library=)(?:cuda|rocm).*layers\.offload=0\b"
_GPU_LISTED = r"inference compute.*library=(cuda|rocm|metal|vulkan|oneapi)"
_RUNNER = r"msg=\Wstarting (?:llama.server|runner)|msg=subprocess"
_SPEED = r"(\d{1,9}\.\d{1,9}) ?(?:tokens per second|tokens/s|tok/s|t/s)"
_BACKEND_FAILED = r"failed to load (\S*ggml-[\w-]+\.(?:so|dll|dylib))"
_NO_BLAS = r"\bBLAS = 0\b"
_THREADS = r"\bn_threads\W{1,3}(\d{1,5})(?: \(n_threads_batch = -?\d+\))? / (\d{1,4})\b"
_THREADS_ASKED = r"(?:\x20-t|--threads|\bn_threads\x20?=|NumThreads:|\bnum_thread\W)\x20?(\d{1,5})\b"
# A list of several Vulkan devices does not say which of them are used.
_INTEGRATED = (
    rf"(?:using device \w+ \(|Found 1 Vulkan devices:.*\n.*|ggml_vulkan: Using |Device \d: )({OWN_GRAPHICS})"
    rf"|selecting single GPU.*description=\W({OWN_GRAPHICS})"
)
_OLLAMAS_INTEGRATED = rf"inference compute.*description=\W({OWN_GRAPHICS}).*type=iGPU"
# AMD's driver gives a card that it does not know the same plain name.
_NOT_INTEGRATED = r"gfx(?:12\d\d|110[0-2]|103[0-24]|90[68a]|94\d)|uma: 0"

_PATTERNS = (
    *(_BUILD, _SERVER_VERSION, _CLIENT_VERSION, _COMMAND, _PROGRAM, _MODEL, _VOCABULARY, _ARCHITECTURE, _TORCH),
    *(_NO_TORCH_CUDA, _RUNTIME, _ARCHS, _FEATURES, _GPU_BACKEND, _CPU_BACKEND, _BACKEND_FAILED, _NO_BLAS),
    *(_STARTED_VERSION, _DISCOVERED, _THREADS, _THREADS_ASKED, _INTEGRATED, CARD, _OLLAMAS_PORT, _SERVER_START),
    *(_BACKEND_NAMED, _BACKEND_LISTED, _GPU_LISTED, _RUNNER, _NAMED_VERSION, _OLLAMAS_INTEGRATED, _NO_LAYER_PLANNED),
)
QUOTAS = dict.fromkeys((*_PATTERNS, *_FORKS.values(), *(pattern for _, pattern in _APPS)), QUOTA)


def program_in(log: Log, signs: Sequence[Sighting], system: str) -> Run:
    shown = _app(log)
    app = shown.value if shown else None
    engine = _ENGINES.get(app, "llama.cpp") if app else None
    # An error may name the build that something wants before the one that is there.
    torch = next((hit for hit in log[_TORCH] if hit.value.endswith("+cpu")), log.first(_TORCH))
    failed = [hit for hit in log[_BACKEND_FAILED] if not harmless.is_excused(hit, log)]
    threads, timed = log.last(_THREADS), log.last(harmless.TIMED)
    speeds = re.findall(_SPEED, timed.text, re.I) if timed else []
    integrated = [hit for hit in log[_INTEGRATED] if not says(_NOT_INTEGRATED, hit.text)]
    if {hit.line for hit in log[_GPU_LISTED]} == {hit.line for hit in log[_OLLAMAS_INTEGRATED]}:
        integrated += log[_OLLAMAS_INTEGRATED]
    alone = [hit for hit in log[_BACKEND_LISTED] if len(_ANY_BACKEND.findall(hit.text)) == 1]
    return Run(
        app=app,
        app_shown=shown,
        app_names=_app_names(shown),
        timed=shown_by(timed),
        speed=Fact(float(speeds[-1]), timed.source) if timed and speeds else None,
        flaw=answers.flaw_in(log),
        stopped_at=_last_stage(log),
        gpu_listed=text_in(log.last(_GPU_LISTED)),
        runner_started=shown_by(log.first(_RUNNER)),
        options=_options(log),
        started=shown_by(starts.first(log)),
        engine=next((fork for fork, pattern in _FORKS.items() if log[pattern]), engine),
        version=_version(log),
        installed_version=text_in(log.first(_CLIENT_VERSION)),
        commands=_commands(log),
        backends_built=_built(log, signs, system),
        backends_loaded=_loaded(log),
        backends_named=_backends(prose.stated(log[_BACKEND_NAMED] or alone)),
        backends_failed=tuple(Fact(hit.value, hit.source) for hit in failed),
        archs=_archs(log[_ARCHS]),
        cuda=version_in(log[_RUNTIME]),
        torch=text_in(torch),
        cpu_features=_cpu_features(log),
        threads=number_in(threads or log.last(_THREADS_ASKED)),
        cpus=Fact(int(threads.groups[1]), threads.source) if threads else None,
        integrated=text_in(next(iter(integrated), None)) if log[CARD] else None,
        model=text_in(log.first(_MODEL)),
        architecture=text_in(log.first(_ARCHITECTURE)),
        vocabulary=number_in(log.first(_VOCABULARY)),
    )


def _app(log: Log) -> Fact[App] | None:
    found = next((Fact(app, log[pattern][0].source) for app, pattern in _APPS if log[pattern]), None)
    port = log.first(_OLLAMAS_PORT)
    if port and not log[_SERVER_START] and not (found and found.value in ("koboldcpp", "lm-studio")):
        return Fact("ollama", port.source)
    return found


def _app_names(shown: Fact[App] | None) -> frozenset[str]:
    if not shown:
        return frozenset()
    line = shown.source.text.lower()
    return frozenset((shown.value, *(name for name in get_args(Product) if name.replace("-", " ") in line)))


def shown_by(hit: Hit | None) -> Fact[bool] | None:
    return Fact(True, hit.source) if hit else None


def text_in(hit: Hit | None) -> Fact[str] | None:
    return Fact(hit.value[:200], hit.source) if hit else None


def number_in(hit: Hit | None) -> Fact[int] | None:
    return Fact(hit.number, hit.source) if hit and hit.number is not None else None


def _version(log: Log) -> Fact[str] | None:
    # A build counts the commits of its clone, so a shallow one is far too low: b7700 from conda-forge says 170.
    # GGUF came after build 1000.
    lowest = 1000 if log[_ARCHITECTURE] else 2
    builds = (hit for hit in log[_BUILD] if (hit.number or 0) >= lowest)
    printed = log.first(_SERVER_VERSION) or log.last(_STARTED_VERSION) or next(builds, None)
    # A report that names several versions does not say which of them wrote the log.
    named = {hit.value: hit for hit in log[_NAMED_VERSION]}
    return text_in(printed or (named.popitem()[1] if len(named) == 1 else None))


def _commands(log: Log) -> tuple[Fact[tuple[str, ...]], ...]:
    """Without quotes, and without the marks that continue a line. Failing any, the program's name alone."""
    commands = []
    for hit in log[_COMMAND]:
        if not says("<BOL>-+(?:version|help|list-devices)", hit.groups[1]):
            words = (word.strip("\\^`'\">") for word in hit.groups[1].split())
            commands.append(Fact((hit.groups[0], *filter(None, words)), hit.source))
    return tuple(commands or (Fact((hit.value,), hit.source) for hit in log[_PROGRAM][:1]))


def _built(log: Log, signs: Sequence[Sighting], system: str) -> Fact[frozenset[str]] | None:
    """Only a build with no GPU code at all can be told from a log."""
    said = [each.sources[0] for each in signs if each.sign.topic == "no-gpu-code"]
    said += [hit.source for hit in log[_TORCH] if hit.value.endswith("+cpu")]
    if log[_TORCH] and not any("+" in hit.value for hit in log[_TORCH]) and system != "macos":
        said += [hit.source for hit in prose.stated(log[_NO_TORCH_CUDA])]
    if not log[_GPU_BACKEND] and not log[harmless.GPU_BUFFER]:
        said += [hit.source for hit in log[_NO_BLAS]]
    return Fact(frozenset(), said[0]) if said else None


def _options(log: Log) -> tuple[Fact[Option], ...]:
    return tuple(Fact(name, hit.source) for name in get_args(Option) for hit in prose.stated(log[cues()[name]])[:1])


def _last_stage(log: Log) -> Fact[Stage] | None:
    found = (
        Fact(name, hit.source) for name in get_args(Stage) for hit in log.ending[-1:] if says(cues()[name], hit.text)
    )
    return next(found, None)


def _backends(hits: Sequence[Hit]) -> Fact[frozenset[str]] | None:
    names = (hit.value.lower() for hit in hits)
    return Fact(frozenset(_BACKEND_NAMES.get(name, name) for name in names), hits[0].source) if hits else None


def _loaded(log: Log) -> Fact[frozenset[str]] | None:
    if log[_GPU_BACKEND]:
        return _backends(log[_GPU_BACKEND])
    if log[_NO_LAYER_PLANNED]:
        # ollama then starts its runner for the CPU, whatever other libraries it has.
        return None
    # The old form of the features' line does not name back ends.
    listed = log[_CPU_BACKEND] or [hit for hit in log[_FEATURES] if not hit.groups[2]]
    # ollama's search for GPUs starts a runner without any, too.
    found = log.last(_DISCOVERED)
    listed = [hit for hit in listed if not found or hit.line > found.line]
    return Fact(frozenset(), listed[-1].source) if listed and not log[harmless.GPU_BUFFER] else None


def _cpu_features(log: Log) -> Fact[frozenset[str]] | None:
    hit = log.last(_FEATURES)
    # The current form is in every start. It is of interest where the log also shows work being done.
    if hit is None or (hit.groups[1] and not log[harmless.TIMED]):
        return None
    on = re.findall(r"\b([A-Z_0-9]+) ?= ?1\b", hit.value)
    return Fact(frozenset(_FEATURE_NAMES[name] for name in on if name in _FEATURE_NAMES), hit.source)


def _archs(hits: Sequence[Hit]) -> Fact[tuple[str, ...]] | None:
    for hit in hits:
        if says("gencode|generate-code|Allowed values", hit.text):
            continue
        # ggml's list does not tell machine code from PTX, so either may be there.
        numbers = [number[:-1] for number in re.findall(r"\d+", hit.groups[1])]
        words = [f"{kind}_{number}" for number in numbers for kind in ("sm", "compute")]
        with suppress(BadInput):
            return Fact(parse_archs(" ".join(words or re.findall(_ARCH, hit.value.lower()))), hit.source)
    return None
