from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from engine.proving.tiny import write_tiny_model
from tests.support.cli import Cli
from tests.support.feeds import Feed
from tests.support.forks import QuickCli
from tests.support.lab import stand_in_driver
from tests.support.ports import spare_port
from tests.support.stand_in_engine import engine_runs, stand_in_package


@dataclass
class Site:
    """A machine with a stand-in driver, and a signed feed of stand-in engines."""

    cli: Cli
    quick: QuickCli
    """For the commands that only set the scene, or look at it."""
    scratch: Path
    feed: Feed
    model: Path
    port: int
    env: dict = field(default_factory=dict)

    def plug_in(self, *gpus, **driver):
        self.env = stand_in_driver(self.scratch, gpus, **driver)

    def publish(self, version, archs=("sm_89",), **options):
        return self.feed.publish(stand_in_package(self.scratch, version, list(archs), **options), version=version)

    def run(self, command, *arguments, env=None):
        return self.cli(command, "--json", *arguments, env=self.env | (env or {}))

    def setup(self, *arguments, **options):
        return self.run("setup", "--feed", "local", "--yes", "--port", self.port, *arguments, **options)

    def install(self, *arguments):
        done = replace(self, cli=self.quick).setup("--model", self.model, "--no-serve", *arguments)
        assert done.code == 0, done
        return done

    def started(self, command, *arguments, env=None):
        return self.cli.started(command, "--json", "--port", self.port, *arguments, env=self.env | (env or {}))

    @property
    def versions(self):
        """Of the active engine and the previous one."""
        status = replace(self, cli=self.quick).run("status").json
        return [status[role] and status[role]["version"] for role in ("active", "previous")]

    @property
    def last_run(self):
        return engine_runs(self.scratch)[-1]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "Tiny Mödel.gguf"
    write_tiny_model(path)
    return path


@pytest.fixture
def site(cli, forks, tmp_path, tiny_model, measured_home):
    site = Site(cli, QuickCli(tmp_path, forks), tmp_path, Feed(tmp_path), tiny_model, spare_port())
    site.feed.add()
    site.plug_in("RTX 4090")
    return site
