"""Real engines' own output, and chats that speak of errors."""

import re
import tomllib

import pytest

from doctor.diagnosis.explain import explain_text
from tests.doctor.test_explain import LOGS

REAL = tomllib.loads((LOGS / "real.toml").read_text("utf-8"))["logs"]
OOM = "cudaMalloc failed: out of memory"
SPEEDS = "[ Prompt: 92.8 t/s | Generation: 18.8 t/s ]"
BANNER = "available commands:\n  /exit or Ctrl+C     stop or exit\n\n\n"
TIMED = "total duration:       1.4s"
AGAIN = "$ ollama run smol\n>>> Send a message (/? for help)"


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
        f"{BANNER}> What is this: {OOM}\n\nYour card is full.\n\n{SPEEDS}",
        f"{BANNER}> Hello\n\nHi\n\n{SPEEDS}\n\n> Name an error\n\nOne is\nError: {OOM}\n\n{SPEEDS}",
        f">>> What is {OOM}?\nYour card is full.\n\n{AGAIN}",
        f">>> Why does llama.cpp crash?\nIt prints:\nSegmentation fault\n\n{TIMED}",
    ],
)
def test_an_error_that_a_chat_speaks_of_is_none(chat):
    assert errors(chat) == []


@pytest.mark.parametrize(
    "log",
    [
        f"{BANNER}> Hello\n\nHi\n{OOM}\nAborted",
        f"{BANNER}> Hello\n\n{OOM}\n\n[ Prompt: 0.0 t/s | Generation: 0.0 t/s ]",
        f"{BANNER}> Hello\n\nHi\nggml_backend_cuda_buffer_type_alloc_buffer: {OOM}\n\n{SPEEDS}",
        f"{BANNER}> Hello\n\nHi\n\n{SPEEDS}\n{OOM}",
        f"{BANNER}> Hello\n\nHi\n\n{SPEEDS}\nA larger model gives\n> {OOM}\nand the small one\n{SPEEDS}",
        f"{BANNER}> Hello\n{OOM}\n$ llama-cli -m m.gguf -ngl 10\n{BANNER}> Hello\nHi\n{SPEEDS}",
        f"{BANNER}> Hello\n\n{OOM}\nAborted (core dumped)\n\nWith fewer layers it works:\n{SPEEDS}",
        f"> Can you post the log?\n\n{OOM}\n\nOn my other machine it runs:\n{SPEEDS}",
        f">>> Hello\nHe asked me toError: {OOM}\n{AGAIN}",
        f">>> Hello\n{OOM}\n>>> Hello again\nHi\n{TIMED}",
        f">>> Hello\n{OOM}\n$ ollama run --verbose smol Hello\nHi\n{TIMED}",
        f">>> Hello\nJan 02 10:00:00 box ollama[7]: {OOM}\nHi\n{TIMED}",
        f">>> NVIDIA GPU installed.\n{OOM}\n{TIMED}",
        f">>> x\n{OOM}\n>>> exit()",
        f'print("loading"); {OOM}',
    ],
)
def test_an_engines_own_error_in_or_beside_a_chat_counts(log):
    assert errors(log) == ["memory.vram"]


def test_a_context_stretched_with_yarn_is_no_suspect():
    log = "main: warning: scaling RoPE frequency by 0.25.\nllama_perf_context_print: eval time = 9.0 ms / 9 runs"
    assert "RoPE" not in str(explain_text(log))


def test_a_socket_that_may_not_be_made_is_no_port():
    assert errors("Error: listen unix /run/ollama.sock: bind: permission denied") == ["state.unwritable"]


def test_a_spinner_that_rubs_itself_out_is_not_quoted():
    assert explain_text(f"|\b-\b\\\b \b{OOM}")[0].evidence == (f"line 1: {OOM}",)
