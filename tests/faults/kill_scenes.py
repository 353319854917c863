"""The commands that are killed, each with the home that it starts from and what must be left afterwards."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.cli import Result
from tests.support.feeds import Feed
from tests.support.forks import Forks
from tests.support.serving import chat
from tests.support.stand_in_engine import stand_in_package

# What differs between two runs that did the same: random names, and files that hold times, ids or fresh keys.
_RANDOM = re.compile(r"\d+-[0-9a-f]{12}|[0-9a-f]{8,}")
_VARYING = re.compile(r"^(logs|servers|feeds|staging|published|models/verified)|manifest\.json|jit-cache")
_MINE = b"The user's own."


@dataclass
class Scene:
    """A command, and the home from before it, to which every kill returns."""

    site: object
    cli: Forks
    home: Path
    command: tuple = ()

    def run(self, *arguments, **point):
        split = arguments.index("--") if "--" in arguments else len(arguments)
        arguments = (*arguments[:split], "--json", *arguments[split:])
        return self.cli.run(*arguments, env=self.site.env, cwd=self.site.scratch, **point)

    def must(self, *arguments):
        done = self.run(*arguments)
        assert done.code == 0, done
        return done.json

    def keep(self, *command):
        self.command = command
        (self.home / "notes.txt").write_bytes(_MINE)
        shutil.copytree(self.home, self.site.scratch / "before", symlinks=True)

    def reset(self):
        shutil.rmtree(self.home)
        shutil.copytree(self.site.scratch / "before", self.home, symlinks=True)

    def fingerprint(self):
        """Equal for two homes that a kill left alike."""
        found = []
        for path in self.home.rglob("*"):
            name = path.relative_to(self.home).as_posix()
            data = path.read_bytes() if path.is_file() else b""
            found.append((_RANDOM.sub("*", name), bool(data) if _VARYING.search(name) else hashlib.sha1(data).digest()))
        return tuple(sorted(found, key=str))

    def strays(self):
        """The processes of a killed run that do not end by themselves. They are ended here."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.cli.scratch):
                    found.append(process)
        deadline = time.monotonic() + 30
        while any(map(_command_of, found)) and time.monotonic() < deadline:
            time.sleep(0.02)
        commands = list(filter(None, map(_command_of, found)))
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return commands


def _command_of(process):
    """Nothing for one that has ended, whether or not it has been waited for."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline()


class Installing(Scene):
    def prepare(self, action, hub):
        """Each engine answers with its version. The update has an install to prune, and all have PTX to compile."""
        site = self.site
        # Inside the home, so that the model's download has steps too.
        site.env |= hub.env | {"HF_HOME": str(self.home / "hf"), "HF_HUB_CACHE": str(self.home / "hf" / "hub")}
        hub.add("owner/tiny", {"tiny-Q8_0.gguf": site.model.read_bytes()})
        setup = ("setup", "--feed", "local", "--yes", "--no-serve", "--port", site.port)
        first = (*setup, "--model", site.model, "--context", "256", "--", "--temp", "0.6")
        installed, offered, command = {
            "install": ("", "3", first),
            "replace": ("2", "3", (*setup, "--model", "owner/tiny:Q8_0", "--", "--top-k", "5")),
            "update": ("12", "3", ("update",)),
            "migrate": ("3", "", ("setup", "--yes", "--no-serve")),
            "rollback": ("23", "", ("rollback",)),
        }[action]
        for version in installed + offered:
            site.publish(version, ["compute_80"], answer=[version])
            if version in installed:
                self.must(*first)
        if action in ("migrate", "rollback"):
            self._to_format_1()
        self.keep(*command)

    def _to_format_1(self):
        state = json.loads((self.home / "state.json").read_text())
        deployment, (served,) = state["deployment"], state["deployment"]["models"]
        kept = ("install", "feed", "cpu", "proven_on", "precompile", "flags")
        engines = {"engine": deployment["engine"], "previous": state["previous"]}
        old = {role: engine and {key: engine[key] for key in kept} for role, engine in engines.items()}
        old["model"] = {"name": served["name"], "path": served["file"]["path"], "context": served["context"]}
        (self.home / "state.json").write_text(json.dumps({"schema": 1, **old, "port": deployment["port"]}))
        (self.home / ".state.json.spare").unlink()

    def seen(self):
        """All that the user chose, once every file has been verified."""
        status = self.must("status", "--verify")
        assert (self.home / "notes.txt").read_bytes() == _MINE
        engines = [status[role] and (status[role]["version"], status[role]["flags"]) for role in ("active", "previous")]
        return *engines, [(model["name"], model["path"], model["context"]) for model in status["models"]]

    def require_working(self, seen):
        """With no --port, so that the stored one is tried too."""
        if seen[0] is None:
            return
        pid = self.cli.start("serve", "--json", env=self.site.env, cwd=self.site.scratch)
        try:
            while not self.cli.read("out").endswith("\n}\n"):
                assert psutil.pid_exists(pid), self.cli.read("err")
                time.sleep(0.02)
            assert Result(0, self.cli.read("out"), "").json["endpoint"], self.cli.read("err")
            assert chat(f"http://127.0.0.1:{self.site.port}/v1") == seen[0][0]
        finally:
            if psutil.pid_exists(pid):
                os.kill(pid, signal.SIGTERM)
            self.cli.finish()


class Publishing(Scene):
    def prepare(self, action, _hub):
        """The feed and its keys lie inside the home, so that their files are steps. A user is subscribed to it."""
        self.feed = Feed(self.home, "published")
        for version in "12":
            self.feed.publish(stand_in_package(self.site.scratch, version), version=version)
        self.feed.add("published")
        if action == "rotate":
            self.keep("feed", "rotate", self.feed.folder, "--keys", self.feed.keys, "--root")
        else:
            self.keep(*self._publishing("3"))

    def _publishing(self, version):
        archive = next(self.site.scratch.glob(f"engine-{version}-*"), None)
        archive = archive or stand_in_package(self.site.scratch, version)
        return "feed", "publish", self.feed.folder, archive, "--keys", self.feed.keys, "--version", version, *_ENGINE

    def seen(self):
        """The versions that the subscriber and a newcomer are offered, each with its whole archive in place."""
        self.must("feed", "update", "published")
        self.must("feed", "add", "newcomer", self.feed.folder, "--root", self.feed.folder / "root.json")
        listed = [self.must("feed", "list", name)["packages"] for name in ("published", "newcomer")]
        self.must("feed", "remove", "newcomer")
        for package in self.feed.catalog.packages:
            assert hashlib.sha256(self.feed.archive_file(package).read_bytes()).hexdigest() == package.files[0].sha256
        return [sorted(package["version"] for package in packages) for packages in listed]

    def require_working(self, _seen):
        """The keys that are left can still sign."""
        self.must("feed", "refresh", self.feed.folder, "--keys", self.feed.keys)


_ENGINE = ("--engine", "llama.cpp")
