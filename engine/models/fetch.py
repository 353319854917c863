"""Gets a model onto the disk: verified, resumable, and shared with the hub cache."""

from pathlib import Path

from msgspec.structs import replace

from engine.models.gguf import local
from engine.models.gguf.header import read_file_header
from engine.models.hub import api, cache
from engine.models.model import HubFile, Model, Projector
from engine.models.resolve import from_cache, not_here, refine, resolve
from feed.base.disk import require_space
from feed.base.failures import Failure, Untrusted
from feed.base.files import home
from feed.base.hashes import read_receipt, write_receipt
from feed.base.locks import locked
from feed.base.progress import Progress, silent
from feed.net.transfer import bytes_present

_CONVERSION = 1
"""Raised when the converter's output changes, so that an older GGUF is not reused."""


def fetch(model: Model, progress: Progress = silent) -> Path:
    """The GGUF, or its first shard. What is already in the cache needs no network."""
    if model.convert and _is_converted(model):
        return _converted_path(model)
    model = refine(model, lambda *_: progress(0, model.size))
    if model.path:
        return Path(model.path)
    assert model.repo and model.revision
    require_space(model.title, needed_space(model))
    paths, done = {}, 0
    for file in model.files:

        def advance(count: int, _: int, before: int = done) -> None:
            progress(before + count, model.size)

        paths[file.name] = fetch_file(model.repo, model.revision, file, advance)
        done += file.size
        progress(done, model.size)
    if model.convert:
        return _convert(model, paths, lambda *_: progress(done, model.size))
    first = paths[model.files[0].name]
    local.local_model(first)
    return first


def on_this_machine(spec: str) -> Model:
    """The model that `spec` means, by its path. It fails rather than use the network."""
    model = resolve(spec, None, ask_hub=False)
    if missing_bytes(model):
        raise not_here(spec)
    if model.path:
        return model
    projector = model.projector and Projector(size=model.projector.size, path=str(fetch_projector(model)))
    title = model.title if model.id.startswith(f"{model.repo}:") else model.id
    return replace(model, path=str(fetch(model)), title=title, projector=projector)


def fetch_projector(model: Model, progress: Progress = silent) -> Path | None:
    """The projector of a model that has been refined, if it has one."""
    projector = model.projector
    if projector and projector.file and model.repo and model.revision:
        return fetch_file(model.repo, model.revision, projector.file, progress)
    return Path(projector.path) if projector and projector.path else None


def missing_bytes(model: Model) -> int:
    """What is left to download. It asks nothing of the network, so for a catalog model it may be an estimate."""
    model = from_cache(model)
    if model.path or (model.convert and _is_converted(model)):
        return 0
    if not (model.repo and model.revision):
        return missing_of_estimate(model)
    files = (*model.files, model.projector and model.projector.file)
    return sum(_missing(model.repo, model.revision, file) for file in files if file)


def missing_of_estimate(model: Model) -> int:
    """For a model whose files are not listed yet. A half-done download counts, so that it can go on."""
    return max(0, model.size - (cache.used_space(model.repo, model.quant) if model.repo and model.quant else 0))


def needed_space(model: Model) -> dict[Path, int]:
    """The bytes still to be written under each folder, which may not exist yet."""
    space = {cache.root(): missing_bytes(model)}
    if model.convert and not _is_converted(model):
        space[home()] = space.get(home(), 0) + model.size
    return {folder: count for folder, count in space.items() if count}


def _missing(repo: str, revision: str, file: HubFile) -> int:
    return file.size - bytes_present(file.size, cache.snapshot_path(repo, revision, file), cache.blob_path(repo, file))


def fetch_file(repo: str, revision: str, file: HubFile, progress: Progress) -> Path:
    """One file of a repository, at its place in the cache. A damaged copy is replaced."""
    snapshot, blob = cache.snapshot_path(repo, revision, file), cache.blob_path(repo, file)
    # Before the lock, so that a cache which may only be read still serves.
    if cache.is_intact(snapshot, file, progress):
        return snapshot
    if api.is_offline() and snapshot.exists():
        advice = "Run this again without --offline or HF_HUB_OFFLINE, to replace it."
        raise Untrusted("trust.hash", f"{snapshot} does not match its size and SHA-256.", advice)
    with locked(cache.lock_path(repo, file), waiting=lambda: progress(bytes_present(file.size, blob), 0)):
        if read_receipt(snapshot) != (file.sha256, True):
            sha256 = api.download_file(repo, revision, file, blob, progress)
            cache.link(blob, snapshot)
            write_receipt(snapshot, sha256)
            cache.name_main(repo, revision)
    return snapshot


def _converted_path(model: Model) -> Path:
    assert model.repo and model.revision
    return home() / "models" / f"{model.revision[:12]}-{_CONVERSION}" / f"{model.repo.partition('/')[2]}-F16.gguf"


def _is_converted(model: Model) -> bool:
    try:
        return bool(read_file_header(_converted_path(model)).tensors)
    except Failure:
        return False


def _convert(model: Model, paths: dict[str, Path], progress: Progress) -> Path:
    from engine.models.hub import smollm

    destination = _converted_path(model)
    with locked(destination.with_name(".lock"), waiting=lambda: progress(0, 0)):
        if not _is_converted(model):
            try:
                smollm.convert(paths, model.title, destination, progress)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                summary = f"The files that a feed lists for {model.title} are not of SmolLM2's kind, the one converted."
                advice = "Tell the feed's publisher, or choose a GGUF."
                raise Failure("model.unsupported", summary, advice, [repr(error)[:200]]) from error
    return destination
