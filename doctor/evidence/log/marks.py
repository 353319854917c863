"""Lines that rules ask for by name, through `Evidence.shown`. None of them is a fault by itself."""

import re

from doctor.evidence.log import answers, harmless, prose
from doctor.evidence.log.load_lines import SIZE, bytes_in
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log

# Their plain package of ollama has no GPU libraries.
PACKAGES_APART = r"\b(?:Arch\x20?Linux|Manjaro|CachyOS|EndeavourOS|NixOS|openSUSE)\b|/nix/store/\w+-ollama"
CLUSTER = r"\bslurm|\b(?:srun|sbatch|salloc|qsub|bsub)\x20|\bPBS_JOBID|\b(?:cluster|login|HPC)\x20(?:node|cluster)"
OWN_GRAPHICS = (
    r"AMD Radeon(?:\(TM\))? (?:\d\d\dM(?: Graphics)?|(?:Vega \d+ )?Graphics)"
    r"|Intel(?:\(R\))? (?:U?HD |Iris(?:\(R\))? Xe |Arc\(TM\) )?Graphics"
)
CARD = (
    r"GeForce|\b[RG]TX\x20?A?\d\d\d|\bRX\x20?\d\d\d\d?\b|Radeon (?:(?:AI )?PRO|VII\b)|\bInstinct\x20MI\d"
    r"|\bArc(?:\(TM\))?\x20(?:[AB]\d|Pro\x20[AB])\d\d"
)

_PRINTED = {
    # PyTorch's own answer, or a gigabyte in use in nvidia-smi's table.
    "in-use": r"(?:CUDA available|is_available\(\))\W+True|\b\d\d\d\d\d?\d?MiB / \d+MiB",
    "given-kfd": r"(?:--device\W\W?|-\x20\W?)/dev/kfd",
    "job-has-a-gpu": (
        r"--gres\W+gpu|--gpus-per-|(?:srun|sbatch|salloc).*(?:--gpus|\x20-G\x20?\d)|SLURM_\w*GPUS|\bngpus=[1-9]"
    ),
    "pod-has-a-gpu": r"nvidia\.com/gpu\W?:\x20*\W?[1-9]",
    "intel-mac": (
        r"x86_64-apple-darwin|macosx_\w+_x86_64|Darwin x86_64|Metal : .*\bAVX = 1|GPU name:\x20+(?:AMD|Intel)"
    ),
    "amdvlk": r"\(AMD open-source driver\)",
    "venus": r"Virtio-GPU Venus",
    "linuxbrew": r"\.linuxbrew/(?:Cellar|opt|bin)/o?llama",
    "phone-gpu": r"\bAdreno\b|\bMali-G\d",
    # Models
    # With a quantised cache, many builds leave their attention to the CPU.
    "odd-attention": r"\b(?:gemma-?3|gpt-oss)\b",
    "vision-model": r"(?:-vision|\d-?vl|\bllava|\bminicpm-v)(?::|-\w)",
    # ollama
    "cuda-listed": r"inference compute.*library=CUDA",
    "rocm-listed": r"library=rocm",
    "rocm-serves": r"amdgpu is supported",
    "vulkan-off": r"experimental Vulkan support disabled",
    "no-library-at-all": r"msg=system CPU\.0\.LLAMAFILE=1 compiler",
    # Each pass of its search names lib/ollama and one folder in it. It names the first alone if there is no other.
    "no-gpu-folder": r"discovery took.*(?:OLLAMA_LIBRARY_PATH|libDirs)=\[[^\x20\]]+\]",
    "dropped": r"filtering device which didn\W+t fully init|failure during GPU discovery.*runner crashed",
    "refresh": r"unable to refresh free memory",
    "igpu-off": r"OLLAMA_IGPU_ENABLE:(?:\x20|false|0)",
    "igpu-on": r"OLLAMA_IGPU_ENABLE[=:]\x22?[1t]",
    "projector": r"projector\.graph=\W[\d.]+ GiB",
    "imported": r"\bollama create\x20",
    "template-found": r"using autodetected template",
    "own-install": r"/usr/local/(?:lib|bin)/ollama\b",
    "rocm-image": r"ollama/ollama:[\w.-]*rocm",
    # llama.cpp
    "device-listed": harmless.GPU_LISTED,
    "device-found": r"ggml_cuda_init: found [1-9]|ggml_vulkan: Found [1-9]",
    "host-buffer": r"(?:CUDA|ROCm|Vulkan)_Host \w+ buffer size",
    # LM Studio
    "failed-survey": r"survey\w* (?:\w+\x20){0,3}unsucces|(?:Failed to|Error) survey|Error trying to query",
    "cuda-12-runtime": r"CUDA\x2012\x20llama\.cpp|nvidia-cuda12-avx",
    # Other programs
    "localai": r"NGPULayers:|with internal loader|\bLocalAI(?:,|\x20v)|localai/localai",
    "flashinfer-target": r"TARGET_CUDA_ARCHS=\W\(\d",
    "bitsandbytes": r"CUDA SETUP: WARNING! libcuda\.so not found",
}
_STATED = {
    # ollama's own installer keeps the models elsewhere.
    "packages-apart": rf"{PACKAGES_APART}|OLLAMA_MODELS:/var/lib/ollama",
    # ollama itself has no SYCL back end.
    "ipex": r"\bipex.llm|ggml_sycl_init|\bSYCL\d\b",
    "from-source": r"\bgo run \. serve|backend from \S*[/\\]build[/\\]+lib[/\\]+ollama|ollama built from source",
    "gpu-package": r"\bollama-(?:cuda|rocm|vulkan)\b",
    # Hypervisors that give their guests no card unless one is passed through.
    "vm": r"\bVirtualBox\b|\bVMware (?:SVGA|Fusion|Virtual Platform)|\bQXL\b|\bParallels Desktop",
    "suspend": r"\bsuspend|hibernat|(?:from|after) sleep|(?:rmmod|modprobe).*nvidia.uvm",
    "own-graphics": OWN_GRAPHICS,
    "card": CARD,
    "nixos": r"\bNixOS\b|/run/opengl-driver",
    # From nvidia-smi: its table of slices with none in it, and a slice in its list.
    "no-slice": r"\| No MIG devices found",
    "slice": r"\bMIG \dg\.\d+gb",
}
"""People write these too, so a denial or a question does not count."""
_GIVEN_GPU = r"--gpus[\x20=]\W?(?:all|device|\d)|--device[\x20=]\W?nvidia\.com/gpu"
_IGNORED_BY_PODMAN = r"podman.*--gpus"  # before its version 5
_CONTEXT_BY_VRAM = r"vram-based default context.*default_num_ctx=\d{5}"
_SMI_MEMORY = r"\b(\d{4,6})MiB / (\d{4,6})MiB"
_FULL = 0.92  # of a GPU's memory
_RESERVE = rf"memory\.gpu_overhead=\W({SIZE})|OLLAMA_GPU_OVERHEAD[=:]\x22?(\d{{1,18}})\b"
_OLLAMAS_GPUS = (
    rf"memory\.available=\W\[([\d.\x20GMiB]+)|inference compute.*library=(?:cuda|rocm|vulkan).*total=\W({SIZE})"
)

PATTERNS = (
    *(*_PRINTED.values(), *_STATED.values(), CLUSTER, _GIVEN_GPU, _CONTEXT_BY_VRAM, _SMI_MEMORY),
    *(_RESERVE, _OLLAMAS_GPUS),
)


def marks_in(log: Log) -> dict[str, Hit | None]:
    """Each mark's line, by its name."""
    return {
        **{name: log.first(pattern) for name, pattern in _PRINTED.items()},
        **{name: stated(log, pattern) for name, pattern in _STATED.items()},
        "given-gpu": next((hit for hit in log[_GIVEN_GPU] if not says(_IGNORED_BY_PODMAN, hit.text)), None),
        "context-by-vram": log.last(_CONTEXT_BY_VRAM),
        "gpu-full": next((hit for hit in log[_SMI_MEMORY] if int(hit.groups[0]) > _FULL * int(hit.groups[1])), None),
        "reply": answers.first_reply(log),
        "all-reserved": _all_reserved(log),
    }


def _all_reserved(log: Log) -> Hit | None:
    """The line by which ollama keeps back more of each GPU's memory than the largest one has."""
    sizes = [bytes_in(size) for hit in log[_OLLAMAS_GPUS] for size in re.findall(r"[\d.]+ [GM]iB", hit.value)]
    if not sizes or not (reserve := log.last(_RESERVE)):
        return None
    kept = int(reserve.value) if reserve.value.isdecimal() else bytes_in(reserve.value)
    return reserve if kept > max(sizes) else None


def stated(log: Log, pattern: str) -> Hit | None:
    """The first line that says so, and does not deny it or ask."""
    return next(iter(prose.stated(log[pattern])), None)
