"""The model that a process has loaded: its header, and how much of its file is still in the process's memory."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from doctor.evidence.app import Load
from doctor.evidence.apps.processes import Observed
from doctor.evidence.search_path import name_of
from doctor.evidence.system.cores import cpus_of
from engine.models.gguf import names
from engine.models.gguf.header import Header
from engine.models.gguf.local import joined_shape, read_shards
from feed.base.failures import Failure

_BLOB = re.compile(r".*[/\\]blobs[/\\](sha256-)?[0-9a-f]{64}")
_PAGE_SLACK = 1 << 17  # bytes; a mapping is cut at whole pages, at both ends


def model_files(seen: Observed) -> list[str]:
    """The GGUF files that it has mapped or open. ollama and the hub's cache name them by their hashes."""
    paths = [*(seen.mapped or ()), *sorted(seen.opened or ())]
    return [path for path in paths if (names.is_gguf(path) or _BLOB.fullmatch(path)) and "mmproj" not in name_of(path)]


def with_model(load: Load, path: str, seen: Observed) -> Load:
    """With what the file at `path` tells. Where it cannot be read, only its name."""
    cpus = cpus_of(seen.pid, seen.env) if load.asked.threads else None
    load = replace(load, name=names.stem(name_of(path)), pid=seen.pid, cpus=cpus)
    first = Path(seen.reach(path))
    try:
        first = first.with_name(names.shard_names(first.name)[0])
        headers = read_shards(first)
        shape = joined_shape(headers, path)
    except (Failure, OSError, ValueError):
        return load
    if _BLOB.fullmatch(path) and isinstance(title := headers[0].metadata.get("general.name"), str):
        load = replace(load, name=title[:80])
    shards = [os.path.realpath(first.with_name(name)) for name in names.shard_names(first.name)]
    sizes = {name_of(file): size for file, size in (seen.mapped or {}).items()}
    mapped = [sizes.get(name_of(shard), 0) for shard in shards]
    beyond = sum(max(size - _input_span(header) - _PAGE_SLACK, 0) for size, header in zip(mapped, headers, strict=True))
    return replace(load, shape=shape, mapped_layers=beyond if any(mapped) else None)


def reported_by_ollama(answer: dict[str, Any]) -> list[Load]:
    """The models of an answer from /api/ps."""
    models = answer.get("models")
    return [
        Load(
            name=str(model.get("name"))[:120],
            size=count_in(model, "size"),
            on_gpu=count_in(model, "size_vram"),
            context=count_in(model, "context_length", 1 << 31) or None,
        )
        for model in (models[:100] if isinstance(models, list) else ())
        if isinstance(model, dict)
    ]


def count_in(answer: Any, key: str, most: int = 1 << 60) -> int | None:
    value = answer.get(key) if isinstance(answer, dict) else None
    return value if type(value) is int and 0 <= value <= most else None


def _input_span(header: Header) -> int:
    """The bytes from the first to the last tensor that llama.cpp always keeps on the CPU, which it maps as one."""
    ends = list(itertools.accumulate(tensor.size + 32 for tensor in header.tensors))
    kept = [
        index
        for index, tensor in enumerate(header.tensors)
        if re.match(r"(per_layer_)?token_(embd|types)|position_embd", tensor.name)
    ]
    return ends[kept[-1]] - ends[kept[0]] + header.tensors[kept[0]].size if kept else 0
