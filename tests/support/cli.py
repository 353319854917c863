"""Runs the installed command line, as a user would."""

import json
import os
import subprocess
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DOCTOR = str(Path(sysconfig.get_path("scripts")) / "doctor")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        document = json.loads(self.out)
        assert document["schema"] == 1
        return document

    @property
    def errors(self):
        """The ids of the error findings, in order."""
        return [finding["id"] for finding in self.json["findings"] if finding["severity"] == "error"]


@dataclass
class Cli:
    cwd: Path

    def __call__(self, *arguments, env=None, input=b"", prefix=(), timeout=240):
        """`env` adds to this process's environment; `prefix` is a wrapper command, such as a simulated machine."""
        done = subprocess.run(
            [*map(str, prefix), DOCTOR, *map(str, arguments)],
            cwd=self.cwd,
            env={**os.environ, **(env or {})},
            input=input,
            capture_output=True,
            timeout=timeout,
        )
        result = Result(done.returncode, done.stdout.decode(), done.stderr.decode(errors="replace"))
        assert "[tool.bug]" not in result.err, result.err
        return result

    @contextmanager
    def started(self, *arguments, env=None):
        """A command that keeps running, such as a server. It is killed when the block ends."""
        with tempfile.TemporaryDirectory() as scratch:
            out, err = Path(scratch, "out"), Path(scratch, "err")
            with out.open("wb") as stdout, err.open("wb") as stderr:
                process = subprocess.Popen(
                    [DOCTOR, *map(str, arguments)],
                    cwd=self.cwd,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                )
            try:
                yield Running(process, out, err)
            finally:
                process.kill()
                process.wait()


@dataclass
class Running:
    process: subprocess.Popen
    out: Path
    err: Path

    @property
    def result(self):
        return Result(self.process.poll(), self.out.read_text(), self.err.read_text())

    def wait_for(self, condition, seconds=240):
        """Until `condition(result so far)` holds. It fails if the command ends first."""
        deadline = time.monotonic() + seconds
        while not condition(result := self.result):
            assert result.code is None and time.monotonic() < deadline, result
            time.sleep(0.02)
        return result

    def report(self, seconds=240):
        """With --json, a server prints its one object once it is serving."""
        return self.wait_for(lambda result: result.out.endswith("\n}\n"), seconds).json

    def stop(self, signal):
        self.process.send_signal(signal)
        self.process.wait(30)
        return self.result
