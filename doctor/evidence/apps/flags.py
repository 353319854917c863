"""What a running engine was told about its model's place. Nothing else of a command line or environment is kept."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from doctor.evidence.app import Load
from doctor.evidence.system.reading import number
from engine.models.memory.settings import ALL_LAYERS, Settings


class _Option(NamedTuple):
    setting: str
    flags: tuple[str, ...]
    variable: str = ""
    """After `LLAMA_ARG_`."""
    fixed: object = None
    """What a flag that takes no value sets."""


# llama.cpp's spellings, with those of koboldcpp, of ollama's runners and of llama-cpp-python's server.
_OPTIONS = (
    _Option("model", ("-m", "--model"), "MODEL"),
    _Option("context", ("-c", "--ctx-size", "--contextsize", "--n-ctx"), "CTX_SIZE"),
    _Option("gpu_layers", ("-ngl", "--gpu-layers", "--n-gpu-layers", "--gpulayers"), "N_GPU_LAYERS"),
    _Option("device", ("-dev", "--device"), "DEVICE"),
    _Option("device", ("--usecpu", "--nogpu"), fixed="none"),
    _Option("cpu_expert_layers", ("-ncmoe", "--n-cpu-moe", "--moecpu"), "N_CPU_MOE"),
    _Option("cpu_expert_layers", ("-cmoe", "--cpu-moe"), "CPU_MOE", fixed=ALL_LAYERS),
    _Option("cpu_dense_layers", ("-ncffn", "--n-cpu-ffn"), "N_CPU_FFN"),
    _Option("override", ("-ot", "--override-tensor", "--overridetensors"), "OVERRIDE_TENSOR"),
    _Option("cache_on_gpu", ("-nkvo", "--no-kv-offload", "--lowvram"), "NO_KV_OFFLOAD", fixed=False),
    _Option("key_type", ("-ctk", "--cache-type-k"), "CACHE_TYPE_K"),
    _Option("value_type", ("-ctv", "--cache-type-v"), "CACHE_TYPE_V"),
    _Option("slots", ("-np", "--parallel"), "N_PARALLEL"),
    _Option("micro_batch", ("-ub", "--ubatch-size"), "UBATCH"),
    _Option("threads", ("-t", "--threads", "--n-threads"), "THREADS"),
    _Option("margin", ("-fitt", "--fit-target"), "FIT_TARGET"),
    _Option("remote", ("--rpc",), "RPC"),
    _Option("offload", ("--cpu-offload-gb",)),
    _Option("old_cpu", ("--noavx2", "--failsafe"), fixed=True),
    _Option("log", ("--log-file",), "LOG_FILE"),
)
_BY_FLAG = {flag: option for option in _OPTIONS for flag in option.flags}
_COUNTS = ("context", "gpu_layers", "cpu_expert_layers", "cpu_dense_layers", "slots", "micro_batch", "threads")
_STEERING = re.compile(
    r"LD_(LIBRARY_PATH|PRELOAD)|(CUDA|NVIDIA|HIP|ROCR|GGML_VK)_VISIBLE_DEVICES|VK_(DRIVER_FILES|ICD_FILENAMES)"
    r"|HSA_OVERRIDE_GFX_VERSION|GGML_(BACKEND_PATH|CUDA_ENABLE_UNIFIED_MEMORY)|GGML_DISABLE_VULKAN"
    r"|OLLAMA_(LLM_LIBRARY|CONTEXT_LENGTH|NUM_PARALLEL|GPU_OVERHEAD|KV_CACHE_TYPE|VULKAN)"
)


class Told(NamedTuple):
    load: Load
    model: str | None
    log: str | None


def steering(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(env.items()) if _STEERING.fullmatch(name)}


def told(arguments: Sequence[str], env: Mapping[str, str]) -> Told:
    """A flag beats a variable, and the last flag beats the others."""
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for option, value, spelling in (*_variables(env), *_flags(arguments)):
        values[option.setting], spelled[option.setting] = value, spelling
    for name in _COUNTS:
        if name in values:
            values[name] = _count(name, str(values[name]))
    if values.get("device") == "none":
        values["gpu_layers"], spelled["gpu_layers"] = 0, spelled["device"]
    if "=CPU" not in values.get("override", ""):
        values.pop("override", None)
    if "remote" in spelled:
        spelled["remote"] = "--rpc"  # Without the names of the user's other machines.
    model, log = values.pop("model", None), values.pop("log", None)
    values.pop("device", None)
    asked = Settings(**{name: value for name, value in values.items() if name in Settings.__struct_fields__})
    load = Load(asked=asked, spelled={name: spelled[name] for name, value in values.items() if value is not None})
    return Told(replace(load, context=asked.context or None), model, log)


def _variables(env: Mapping[str, str]) -> list[tuple[_Option, object, str]]:
    found: list[tuple[_Option, object, str]] = []
    for option in _OPTIONS:
        name = f"LLAMA_ARG_{option.variable}"
        if not option.variable or name not in env:
            continue
        if option.fixed is None:
            found.append((option, env[name], f"{name}={env[name]}"))
        elif env[name].lower() in ("1", "true", "on", "enabled"):
            found.append((option, option.fixed, f"{name}={env[name]}"))
    return found


def _flags(arguments: Sequence[str]) -> list[tuple[_Option, object, str]]:
    found: list[tuple[_Option, object, str]] = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if (option := _BY_FLAG.get(flag.replace("_", "-"))) is None:
            continue
        if option.fixed is not None:
            found.append((option, option.fixed, word))
        elif equals:
            found.append((option, value, word))
        elif not re.match(r"-\D|$", following):
            found.append((option, following, f"{word} {following}"))
    return found


def _count(setting: str, value: str) -> int | None:
    """None where the choice is left to the engine, as by -1 or `auto`."""
    if setting == "gpu_layers" and value in ("all", "-2"):
        return ALL_LAYERS
    count = number(value)
    least = 0 if setting == "gpu_layers" else 1
    return count if count is not None and least <= count < 1 << 31 else None
