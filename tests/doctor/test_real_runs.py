"""Real engines' own output, and chats that speak of errors."""

import re
import tomllib

import pytest

from doctor.diagnosis.explain import explain_text
from tests.doctor.test_explain import LOGS

REAL = tomllib.loads((LOGS / "real.toml").read_text("utf-8"))["logs"]
OOM = "cudaMalloc failed: out of memory"
SPEEDS = "[ Prompt: 92.8 t/s | Generation: 18.8 t/s ]"


def errors(text):
    return [each.id for each in explain_text(text) if each.severity == "error"]


@pytest.mark.parametrize("name", [name for name in REAL if REAL[name]["cause"] != "none"])
def test_a_planted_fault_is_named_with_its_cure(name):
    first = explain_text(REAL[name]["input"])[0]
    assert first.id == REAL[name]["cause"]
    assert re.search(REAL[name]["says"], first.fix.text), first.fix.text


@pytest.mark.parametrize("name", [name for name in REAL if REAL[name]["cause"] == "none"])
def test_a_healthy_chat_raises_no_alarm(name):
    assert {each.severity for each in explain_text(REAL[name]["input"])} <= {"info"}


@pytest.mark.parametrize(
    "chat",
    [
        f"> What is this: {OOM}?\n\nYour card is full.\n\n{SPEEDS}",
        f"available commands:\n  /exit or Ctrl+C     stop or exit\n\n> Name an error\n\nOne is\n{OOM}\n\n{SPEEDS}",
        f">>> What is {OOM}?\nYour card is full.\n\n>>> Send a message (/? for help)",
        f">>> Name an error\nOne is {OOM}.\n\n>>> Another\nSegmentation fault\n\ntotal duration: 1.4s",
    ],
)
def test_an_error_that_a_chat_speaks_of_is_none(chat):
    assert errors(chat) == []


@pytest.mark.parametrize(
    "log",
    [
        f"> How are you?\n\nHi\n{OOM}\nAborted",
        f"> How are you?\n\n{OOM}\n\n[ Prompt: 0.0 t/s | Generation: 0.0 t/s ]",
        f"> How are you?\n\nHi\nggml_backend_cuda_buffer_type_alloc_buffer: {OOM}\n\n{SPEEDS}",
        f"> How are you?\n\nHi\n\n{SPEEDS}\n{OOM}",
        f"> How are you?\n\nHi\n\n{SPEEDS}\n{OOM}\n> Again?\n\nHi\n\n{SPEEDS}",
        f"> {OOM}\n> How are you?\n> {SPEEDS}",
        f"> {OOM}\n\nOn my other machine it runs:\n{SPEEDS}",
        f">>> How are you?\nError: llama runner process has terminated: {OOM}\n>>> Send a message (/? for help)",
        f">>> model.generate(tokens)\n{OOM}\n>>> exit()",
        f'print("loading"); {OOM}',
    ],
)
def test_an_engines_own_error_in_or_beside_a_chat_counts(log):
    assert errors(log) == ["memory.vram"]


def test_a_spinner_that_rubs_itself_out_is_not_quoted():
    assert explain_text(f"|\b-\b\\\b \b{OOM}")[0].evidence == (f"line 1: {OOM}",)
