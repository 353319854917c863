"""What other programs read: help, the systemd unit and shell completion. And the wording of progress."""

import os
import shutil
import subprocess
from pathlib import Path

from doctor.flow.events import Advanced
from doctor.flow.pace import Pace
from tests.support.cli import DOCTOR
from tests.support.materials import need


def test_the_unit_keeps_every_word_whole(cli):
    unit = cli("unit", "--port", "9000", "--", "--alias", 'a "b"\n$HOME 100%').out
    start = next(line for line in unit.splitlines() if line.startswith("ExecStart="))
    assert start.endswith(r'"serve" "--port" "9000" "--" "--alias" "a \x22b\x22\x0a$$HOME 100%%"')
    assert r'doctor h\xc3\xb6m\xc3\xa9"' in unit


def test_bash_completes_commands_and_flags():
    need(shutil.which("bash"), "bash")
    script = """
        eval "$(doctor completion bash)"
        COMP_WORDS=(doctor roll) COMP_CWORD=1; _doctor_completion doctor
        COMP_WORDS=(setup --fam) COMP_CWORD=1; _setup_completion setup
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(DOCTOR).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == ["rollback", "--family"]


def test_what_a_resumed_download_already_had_does_not_count_as_speed():
    pace = Pace()
    lines = [pace.describe(Advanced("model", done * 10**6, 10**10), now) for now, done in enumerate((0, 4000, 4050))]
    assert lines[1:] == ["4.0 GB of 10.0 GB", "4.0 GB of 10.0 GB, 50 MB/s, 2 min left"]
