"""The model families, read from the catalog in `data/`: one TOML file each, its best model last."""

import tomllib
from importlib import resources

import msgspec
from msgspec import Struct

from engine.models import estimate
from engine.models.header import Value
from engine.models.model import HubFile, Model
from engine.models.shape import Parameters, shape_of


class Family(Struct, frozen=True):
    name: str
    title: str
    models: tuple[Model, ...]
    """From the least capable to the most; the quantisations of one model are together, smallest first."""


class _Quant(Struct, forbid_unknown_fields=True):
    name: str
    file: str | None = None
    """Where the name alone does not pick one file."""
    size: int | None = None
    """As the source gives it. Without it, the size is worked out from the shape and the bits a weight."""
    dense_bits: float | None = None
    shards: int = 1
    source: str | None = None


class _Entry(Struct, forbid_unknown_fields=True):
    id: str
    title: str
    repo: str
    sources: list[str]
    architecture: str
    parameters: dict[str, int | tuple[int, ...]]
    quants: list[_Quant]
    tied: bool = False
    engines: tuple[str, ...] = ()
    revision: str | None = None
    files: tuple[HubFile, ...] = ()
    convert: bool = False


class _Document(Struct, forbid_unknown_fields=True):
    schema: int
    title: str
    model: list[_Entry]


def _read(name: str) -> Family:
    text = resources.files("engine.models").joinpath("data", f"{name}.toml").read_text("utf-8")
    document = msgspec.convert(tomllib.loads(text), _Document)
    models = (_model(name, entry, quant) for entry in document.model for quant in entry.quants)
    return Family(name, document.title, tuple(models))


def _model(family: str, entry: _Entry, quant: _Quant) -> Model:
    metadata: dict[str, Value] = {f"{entry.architecture}.{key}": value for key, value in entry.parameters.items()}
    metadata["general.architecture"] = entry.architecture
    counts = estimate.parameter_counts(Parameters(metadata, entry.id), entry.tied)
    total = quant.size or round(sum(counts.values()) * estimate.BITS[quant.name] / 8)
    return Model(
        id=f"{entry.id}:{quant.name.lower()}",
        title=entry.title if entry.convert else f"{entry.title} {quant.name}",
        family=family,
        size=sum(file.size for file in entry.files) or total,
        shape=shape_of(metadata, estimate.estimated_tensors(counts, total, quant.dense_bits), entry.id),
        estimated=not entry.files,
        shards=quant.shards,
        repo=entry.repo,
        quant=quant.file or quant.name,
        revision=entry.revision,
        files=entry.files,
        convert=entry.convert,
        engines=entry.engines,
    )


FAMILIES: dict[str, Family] = {name: _read(name) for name in ("smollm",)}
