"""Runs the installed command line, as a user would."""

import json
import os
import subprocess
import sysconfig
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
