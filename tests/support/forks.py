"""Runs the command line in forks of one process, each of which may SIGKILL itself at a chosen point.

Killing at a random time would mostly hit Python's start-up. A point is therefore a step, and a delay after it. The
steps are the file operations inside DOCTOR_HOME, and the moments before and after a process is started.

Each line of input is an order in JSON. It is answered by a line with the fork's id, and then one with its exit code.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.cli import Cli, Result

# Imported once, which is what makes hundreds of runs affordable.
MODULES = (
    "doctor.cli.chat",
    "doctor.cli.feeds.publish",
    "doctor.cli.install",
    "doctor.cli.lineup",
    "doctor.cli.manage",
    "doctor.cli.serve",
    "doctor.console.flow_view",
    "doctor.diagnosis.rules.smoke",
    "doctor.flow.lineup",
    "doctor.flow.setup",
    "doctor.flow.update",
    "doctor.flow.restart",
    "feed.trust.client",
    "engine.proving.tiny_experts",
    "filelock",
    "requests",
)


@dataclass
class Forks:
    scratch: Path
    start_server: Callable[[], subprocess.Popen]
    server: subprocess.Popen | None = None
    pid: int = 0

    def start(self, *arguments, env, cwd, step=None, delay=0):
        # A setup screen that runs in this process ends all its children when it is cancelled, the server among them.
        if self.server is None or self.server.poll() is not None:
            self.server = self.start_server()
        # A killed run cannot delete its temporary files.
        env = {**os.environ, "TMPDIR": str(self.scratch), **env}
        order = {"arguments": [*map(str, arguments)], "env": env, "cwd": str(cwd), "step": step, "delay": delay}
        for name in ("out", "err", "steps"):
            (self.scratch / name).write_bytes(b"")
        print(json.dumps(order), file=self.server.stdin, flush=True)
        self.pid = int(self.server.stdout.readline())
        return self.pid

    def read(self, name):
        return (self.scratch / name).read_bytes().decode()

    def finish(self):
        try:
            code = int(self.server.stdout.readline())
        except BaseException:
            # A test that runs out of time must not leave its answer for the next one.
            os.kill(self.pid, signal.SIGKILL)
            self.server.stdout.readline()
            raise
        return Result(code, self.read("out"), self.read("err"))

    def run(self, *arguments, **order):
        self.start(*arguments, **order)
        return self.finish()

    @property
    def steps(self):
        """Those of the last run."""
        return self.read("steps").splitlines()


@dataclass
class QuickCli(Cli):
    """Spares a command Python's start-up, unless it runs under a prefix."""

    forks: Forks

    def __call__(self, *arguments, env=None, prefix=()):
        if prefix:
            return super().__call__(*arguments, env=env, prefix=prefix)
        result = self.forks.run(*arguments, env=env or {}, cwd=self.cwd)
        assert "[tool.bug]" not in result.err, result.err
        return result


@contextlib.contextmanager
def serving_forks():
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        # A fork must not lose threads that it counts on.
        env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        command, root = [sys.executable, "-m", __name__, scratch], Path(__file__).parents[2]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        yield Forks(Path(scratch), lambda: servers.enter_context(subprocess.Popen(command, cwd=root, env=env, **pipes)))


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run(scratch, arguments, env, cwd, step, delay):
    from doctor.cli import main

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(scratch / name, os.O_WRONLY), descriptor)
    journal, home = os.open(scratch / "steps", os.O_WRONLY | os.O_APPEND), os.environ["DOCTOR_HOME"]
    numbers, start = iter(range(sys.maxsize)), subprocess.Popen.__init__

    def passing(what):
        os.write(journal, f"{what!a}\n".encode())
        if next(numbers) == step:
            threading.Timer(delay, _die).start() if delay else _die()

    def audit(event, details):
        if event.startswith(("open", "os.", "shutil.")) and details and str(details[0]).startswith(home):
            passing(f"{event} {str(details[0]).removeprefix(home)}")

    def starting(process, argv, *others, **options):
        passing(f"starting {os.path.basename(argv[0])}")
        start(process, argv, *others, **options)
        passing(f"started {os.path.basename(argv[0])}")

    sys.addaudithook(audit)
    subprocess.Popen.__init__ = starting
    sys.argv = ["doctor", *arguments]
    try:
        main()
    except SystemExit as ending:
        if step is not None:
            _die()  # The delay outlasted the work.
        sys.stdout.flush()
        os._exit(ending.code)


if __name__ == "__main__":
    for module in MODULES:
        importlib.import_module(module)
    for line in sys.stdin:
        if not (child := os.fork()):
            _run(Path(sys.argv[1]), **json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
