"""The user's Hugging Face cache, in huggingface_hub's own layout, so that each tool finds what the other fetched."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from engine.models.gguf import local, names
from engine.models.model import HubFile
from feed.base.files import rename, write_atomically
from feed.base.hashes import has_hash, read_receipt
from feed.base.progress import Progress
from feed.net.transfer import partial_path


def root() -> Path:
    return _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", _hub_home() / "hub"))


def token_path() -> Path:
    return _setting("HF_TOKEN_PATH", _hub_home() / "token")


def _hub_home() -> Path:
    return _setting("HF_HOME", _setting("XDG_CACHE_HOME", "~/.cache") / "huggingface")


def _setting(variable: str, default: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(os.environ.get(variable) or default))))


def folder(repo: str) -> Path:
    return root() / f"models--{repo.replace('/', '--')}"


def git_id(text: str | None) -> str | None:
    """`text`, if it is one. These become names of files, so nothing else that a server sends will do."""
    return text if text and re.fullmatch("[0-9a-f]{40}", text) else None


def used_space(repo: str, quant: str) -> int:
    """By this model's finished shards, and by all unfinished downloads, whose names do not tell their model."""
    paths = set(folder(repo).glob(str(partial_path(Path("blobs/*")))))
    for snapshot in folder(repo).glob("snapshots/*"):
        for first in names.matching(local.gguf_names(snapshot), quant):
            paths |= {(snapshot / name).resolve() for name in names.shard_names(first)}
    return sum(path.stat().st_size for path in paths if path.is_file())


def snapshot_path(repo: str, revision: str, file: HubFile) -> Path:
    return folder(repo) / "snapshots" / revision / file.name


def blob_path(repo: str, file: HubFile) -> Path:
    return folder(repo) / "blobs" / (file.blob or file.sha256 or hashlib.sha256(file.name.encode()).hexdigest())


def find(repo: str, quant: str) -> tuple[str, tuple[HubFile, ...]] | None:
    """The newest cached revision that holds every shard of this model."""
    for snapshot in sorted(folder(repo).glob("snapshots/*"), key=os.path.getmtime, reverse=True):
        picked = names.matching(local.gguf_names(snapshot), quant)
        shards = names.shard_names(picked[0]) if len(picked) == 1 else ()
        if shards and all((snapshot / name).is_file() for name in shards):
            return snapshot.name, tuple(_cached_file(snapshot, name) for name in shards)
    return None


def listing(repo: str, revision: str) -> dict[str, HubFile]:
    """The GGUF files that a snapshot holds."""
    snapshot = folder(repo) / "snapshots" / revision
    return {name: _cached_file(snapshot, name) for name in local.gguf_names(snapshot) if (snapshot / name).is_file()}


def recorded_hash(path: Path) -> str | None:
    """What a file of a snapshot must hash to: its blob's name or, where there are no links, its receipt."""
    blob = path.readlink().name if path.is_symlink() else ""
    return blob if re.fullmatch("[0-9a-f]{64}", blob) else read_receipt(path)[0]


def _cached_file(snapshot: Path, name: str) -> HubFile:
    return HubFile(name, (snapshot / name).stat().st_size, recorded_hash(snapshot / name))


def link(blob: Path, snapshot: Path) -> None:
    """Where there are no symbolic links, the file itself moves into the snapshot, as huggingface_hub does it."""
    snapshot.parent.mkdir(parents=True, exist_ok=True)
    snapshot.unlink(missing_ok=True)
    with contextlib.suppress(OSError, NotImplementedError):
        snapshot.symlink_to(os.path.relpath(blob, snapshot.parent))
    if not snapshot.is_file():
        rename(blob, snapshot)


def name_main(repo: str, revision: str) -> None:
    """Lets other tools find the snapshot offline. A reference that they wrote is theirs, and stays."""
    reference = folder(repo) / "refs" / "main"
    if git_id(revision) and not reference.exists():
        write_atomically(reference, revision.encode())


def lock_path(repo: str, file: HubFile) -> Path:
    """The lock that huggingface_hub takes for the same file."""
    return root() / ".locks" / folder(repo).name / f"{blob_path(repo, file).name}.lock"


def is_intact(path: Path, file: HubFile, progress: Progress) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    return file.sha256 is None or has_hash(path, file.sha256, progress)
