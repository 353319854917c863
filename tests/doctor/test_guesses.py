"""What `explain` makes of a line that no sign knows. The lines here are made up, so that none ever will."""

import pytest

from doctor.diagnosis.advice.table import word
from doctor.diagnosis.explain import explain_text
from doctor.evidence.known import Evidence
from doctor.evidence.log import likeness
from doctor.evidence.log.read import read_log
from doctor.evidence.log.unknown import likenesses
from doctor.evidence.snapshot import Host, Snapshot

PORT = "cannot bind the listening socket, its address is taken already"
ROCM = "Error: the gfx target of this card has no Tensile library in rocblas"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"Error: {PORT}", "network.port"),
        ("fatal: the disk has not enough free space left", "memory.disk"),
        ("RuntimeError: this NVIDIA driver is much too old, update the driver", "driver.too-old"),
        (ROCM, "rocm.unsupported-gfx"),
    ],
)
def test_a_reworded_error_gets_the_cause_of_those_it_reads_like_as_a_guess(line, cause):
    first = explain_text(line)[0]
    assert (first.id, first.severity, first.confidence) == (cause, "error", "possible")
    assert "I do not know this message" in first.summary and first.evidence == (f"line 1: {line}",)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("OSError: [Errno 22] Invalid argument", "engine.failed"),
        ("Error: mmap: invalid argument", "engine.failed"),
        ("RuntimeError: Triton Error [CUDA]: invalid argument", "engine.bug"),
        ("RuntimeError: Triton Error [HIP]:  Code: 1, Messsage: invalid argument", "engine.bug"),
        ("RuntimeError: CUDA driver error: invalid argument", "engine.bug"),
        ('Error: invalid argument "x" for "--keepalive" flag', "input.usage"),
        ("Error: invalid argument, expected a number", "input.usage"),
    ],
)
def test_a_calls_invalid_argument_is_not_one_of_the_command_line(line, cause):
    assert explain_text(line)[0].id == cause


def test_a_reason_outranks_the_words_that_carry_it():
    assert explain_text("error loading model: no free space left on this disk")[0].id == "memory.disk"


def test_a_cause_that_the_machine_cannot_have_is_not_guessed():
    assert "rocm.unsupported-gfx" not in [each.id for each in explain_text(f"GPU: NVIDIA RTX 4080\n{ROCM}")]


def test_a_line_that_reports_no_failure_is_only_a_warning_and_nothing_once_the_program_serves():
    first = explain_text(PORT)[0]
    assert (first.id, first.severity) == ("network.port", "warning")
    assert explain_text(f"{PORT}\nserver is listening on http://127.0.0.1:8081\n") == ()


def test_a_traceback_that_is_cut_off_at_its_raise_is_read_but_other_source_code_is_not():
    code = f'    raise OSError("{PORT}")\n'
    assert explain_text(code)[0].id == "network.port"
    assert explain_text(f"{code}    return server\n") == ()


def test_a_message_that_is_known_by_its_status_says_nothing_of_another():
    assert not any("137" in example.message.pattern for example, _ in likeness.nearest("exit status 3"))


def test_the_advice_that_an_example_lends_needs_no_value_from_a_rule():
    for name in {example.sign.advice or example.sign.id for example in likeness.examples()}:
        assert word(f"{{{name}}}", Evidence(machine=Snapshot(host=Host(platform="linux-x86_64"))), {})


def test_a_builds_messages_are_borrowed_only_where_something_is_built():
    line = "Error: no compiler for CUDA could be found anywhere"

    def borrows(text):
        ((evidence,),) = read_log([text]).reports
        return any(like.sign.task for suspect in evidence.suspects for like in likenesses(suspect))

    assert borrows(line) and not borrows(line.replace("compiler", "toolkit"))


def test_a_programs_name_is_no_likeness():
    assert explain_text("Error: llama-server process has terminated: exit status 1")[0].id == "engine.bug"


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ("RAM: 16 GB\nllama-3-70b.Q4_0.gguf", "memory.host"),
        ("RAM: 64 GB\nllama-3-70b.Q4_0.gguf", "engine.bug"),
        ("16 GB VRAM\nllama-3-70b.Q4_0.gguf", "engine.bug"),
        ("RAM: 32 GB\nGPU: NVIDIA RTX 4090\nllama-3-70b.Q4_0.gguf", "engine.bug"),
        ("CPU: Intel Core i5-3470", "cpu.illegal-instruction"),
        ("CPU: Intel Core i5-13400", "engine.bug"),
        ("CPU: Intel Core i5-3470\nSegmentation fault", "engine.bug"),
    ],
)
def test_an_end_without_a_reason_is_put_down_to_what_the_machine_lacks(facts, cause):
    first = explain_text(f"{facts}\n(Exit code: 18446744072635810000). Unknown error.\n")[0]
    assert (first.id, first.confidence) == (cause, "possible")
