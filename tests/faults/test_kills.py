"""SIGKILL at seeded random points. DOCTOR_TEST_KILLS=200 runs the full number; `-s` shows how the kills fell."""

import contextlib
import os
import random
import shutil
import signal
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.faults.killable import Forks
from tests.support.cli import Result
from tests.support.serving import chat

KILLS = int(os.environ.get("DOCTOR_TEST_KILLS", "5"))
SHARES = {"install": 0.4, "update": 0.4, "rollback": 0.2}

pytestmark = pytest.mark.timeout(300 + 20 * KILLS)


@dataclass
class Scene:
    """A command, and the home from before it, to which every kill returns."""

    site: object
    cli: Forks
    home: Path
    command: tuple = ()

    def run(self, *arguments, **point):
        return self.cli.run(*arguments, "--json", env=self.site.env, cwd=self.site.scratch, **point)

    def prepare(self, action):
        """The versions before and after. Each engine answers with its own."""
        setup = ("setup", "--feed", "local", "--yes", "--model", self.site.model, "--no-serve")
        # The update has an install to prune, and the last package has PTX to compile.
        releases = {"install": "3", "update": "123", "rollback": "23"}[action]
        for version in releases:
            self.site.publish(version, ["compute_80"], answer=[version])
            if version != releases[-1] or action == "rollback":
                assert self.run(*setup).code == 0
        self.command = setup if action == "install" else (action,)
        shutil.copytree(self.home, self.site.scratch / "before")
        return {"install": (None, "3"), "update": ("2", "3"), "rollback": ("3", "2")}[action]

    def reset(self):
        shutil.rmtree(self.home)
        shutil.copytree(self.site.scratch / "before", self.home)

    def active(self):
        status = self.run("status", "--verify")
        assert status.code == 0, status
        return status.json["active"] and status.json["active"]["version"]

    def answer(self):
        pid = self.cli.start("serve", "--port", self.site.port, "--json", env=self.site.env, cwd=self.site.scratch)
        try:
            while not self.cli.read("out").endswith("\n}\n"):
                assert psutil.pid_exists(pid), self.cli.read("err")
                time.sleep(0.02)
            report = Result(0, self.cli.read("out"), "").json
            assert report["endpoint"], report
            return chat(report["endpoint"]["url"])
        finally:
            if psutil.pid_exists(pid):
                os.kill(pid, signal.SIGTERM)
            self.cli.finish()

    def strays(self):
        """The processes of a killed run that do not end by themselves. They are ended here."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.cli.scratch):
                    found.append(process)
        deadline = time.monotonic() + 15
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


@pytest.fixture
def scene(site, web, forks, doctor_home):
    return Scene(site, forks, doctor_home)


@pytest.mark.parametrize("action", SHARES)
def test_after_a_kill_the_old_or_the_new_engine_works_and_a_rerun_completes(scene, action):
    old, new = scene.prepare(action)
    scene.reset()
    assert scene.run(*scene.command).code == 0
    steps, chance, outcomes = len(scene.cli.steps), random.Random(action), Counter()
    count = round(KILLS * SHARES[action])
    for number in range(count):
        # One point in each stretch of the run, so that a small sample reaches its end too.
        step = int((number + chance.random()) * steps / count)
        point = {"step": step, "delay": chance.choice([0, 10 ** chance.uniform(-4, -1)])}
        scene.reset()
        assert scene.run(*scene.command, **point).code == -signal.SIGKILL
        where = (point, scene.cli.steps[-3:])
        assert scene.strays() == [], where
        active = scene.active()
        assert active in (old, new), where
        assert active is None or scene.answer() == active, where
        outcomes[active] += 1
        # A rollback that got through is complete, and another would undo it.
        if (action, active) != ("rollback", new):
            rerun = scene.run(*scene.command)
            assert (rerun.code, scene.active()) == (0, new), (where, rerun)
            assert list(scene.home.glob("staging/*")) == [], where
    assert scene.answer() == new
    print(f"\n{action}: {count} kills among {steps} steps; {outcomes[old]} left the old state, {outcomes[new]} the new")


def test_a_kill_just_as_the_engine_starts_does_not_leave_it_running(scene):
    scene.prepare("install")
    scene.reset()
    scene.run(*scene.command)
    # The first start only asks for its usage.
    step = [number for number, what in enumerate(scene.cli.steps) if "started llama-server" in what][1]
    scene.reset()
    scene.run(*scene.command, step=step)
    assert "started llama-server" in scene.cli.steps[-1]
    assert scene.strays() == []
