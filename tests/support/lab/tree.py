"""A machine's files, in a folder that will become its root."""

import os
from collections import defaultdict
from pathlib import Path


class Tree:
    def __init__(self, root):
        self.root = root
        self.packages = defaultdict(list)

    def __truediv__(self, path):
        return self.root / str(path).lstrip("/")

    def _room_for(self, path):
        place = self / path
        # A link to an absolute path leads out to the real machine, as long as this folder is not the root.
        assert place.parent.resolve().is_relative_to(self.root), f"{path} lies behind a link"
        place.parent.mkdir(parents=True, exist_ok=True)
        place.unlink(missing_ok=True)
        return place

    def folder(self, path):
        self._room_for(Path(path, "any"))
        return self / path

    def write(self, path, content="", mode=0o644):
        place = self._room_for(path)
        place.write_bytes(content.encode() if isinstance(content, str) else content)
        place.chmod(mode)

    def write_all(self, folder, files):
        for name, content in files.items():
            self.write(f"{folder}/{name}", content if isinstance(content, bytes) else f"{content}\n")

    def link(self, path, target):
        self._room_for(path).symlink_to(target)

    def matches(self, pattern):
        found = [
            path for path in self.root.glob(pattern.lstrip("/")) if path.parent.resolve().is_relative_to(self.root)
        ]
        assert found, f"nothing in the machine matches {pattern}"
        return found

    def give(self, path, uid):
        for each in (self / path, *(self / path).rglob("*")):
            os.chown(each, uid, uid, follow_symlinks=False)
