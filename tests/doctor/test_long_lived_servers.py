"""A server's log holds restarts, several models and failed requests. The lines are from real runs."""

import pytest

from tests.doctor.test_explain import cause, read
from tests.doctor.test_whole_logs import ANSWERS, ON_CPU, ON_GPU, WITH_GPU, WITHOUT_GPU

QUIET = """0.00.001.654 I srv  llama_server: initializing ...
0.00.006.637 I cmn  common_param: common_params_print_info: verbosity = 3 (adjust with the `-lv N` CLI arg)
"""
VERBOSE = """0.00.005.676 I srv  llama_server: initializing ...
0.00.014.307 I cmn  common_param: common_params_print_info: build 12651 (unknown) with GNU 12.2.0 for Linux x86_64
"""
LOADS = "0.00.009.067 I srv    load_model: loading model 'm/{}.gguf'\n".format
LISTENS = "0.00.915.485 I srv  server_on_li: listening on http://127.0.0.1:56075\n"
TIMED = (
    "0.01.562.269 I slot print_timing: id  0 | task 0 |        eval time =     135.67 ms /     4 tokens "
    "(   45.22 ms per token,    22.11 tokens per second)\n"
)
NO_FILE = "0.00.020.728 E gguf_init_from_file: failed to open GGUF file 'm/smoll.gguf' (No such file or directory)\n"
UNKNOWN = "llama_model_load: error loading model: unknown model architecture: 'qwen9'\n"
TAKEN = "0.00.007.032 E srv         start: couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 43247\n"
DIED = 'level=ERROR source=server.go:1654 msg="post predict" error="Post \\"http://127.0.0.1:1/completion\\": EOF"\n'
FAILS = '[GIN] 2026/12/31 - 09:04:45 | {} |  810.373515ms |       127.0.0.1 | POST     "/api/generate"\n'.format


@pytest.mark.parametrize("since", [LISTENS, LISTENS + TIMED])
def test_a_healthy_server_that_does_not_name_its_build_is_quiet(since):
    assert read(QUIET + LOADS("smol") + since) == ()


@pytest.mark.parametrize("first", [QUIET, VERBOSE], ids=["quiet", "verbose"])
@pytest.mark.parametrize("second", [QUIET, VERBOSE], ids=["quiet", "verbose"])
def test_its_restarts_are_told_apart_at_any_verbosity(first, second):
    assert cause(read(first + LOADS("new") + UNKNOWN + second + TAKEN)) == "network.port"
    (past,) = read(first + LOADS("smoll") + NO_FILE + second + LOADS("smol") + LISTENS + TIMED)
    assert (past.id, past.severity) == ("model.access", "warning")
    assert "started again, at line 5. Since then it has answered" in past.summary
    # Another model's answer does not show that this one would load.
    assert cause(read(first + LOADS("new") + UNKNOWN + second + LOADS("smol") + TIMED)) == "model.unsupported"


def test_a_model_that_failed_before_an_answer_does_not_explain_a_later_crash():
    crash, *others = read(WITH_GPU + UNKNOWN + ON_GPU + ANSWERS + DIED)
    assert (crash.id, crash.severity) == ("engine.bug", "error")
    assert any("qwen9" in each.summary and "answered after that" in each.summary for each in others)
    assert cause(read(WITH_GPU + ON_GPU + ANSWERS + UNKNOWN + DIED)) == "model.unsupported"
    assert cause(read(WITH_GPU + UNKNOWN + ON_GPU + ANSWERS)) == "model.unsupported"


def test_a_damaged_model_that_nobody_runs_is_no_fault():
    unread = (
        'level=WARN source=model_show_cache.go:336 msg="failed to hydrate local model show cache" model=cut:latest '
        'error="tensor \\"blk.2.attn_q.weight\\" offset+size (150259616) exceeds file size (150000000)"\n'
    )
    assert read(WITH_GPU + unread + ON_GPU + ANSWERS) == ()
    assert cause(read(WITH_GPU + unread + ON_GPU + DIED)) == "engine.bug"


@pytest.mark.parametrize(("status", "found"), [(400, "input.usage"), (404, "model.access"), (500, "engine.bug")])
def test_a_last_request_that_failed_comes_before_the_lack_of_a_gpu(status, found):
    assert read(WITHOUT_GPU + ON_CPU + ANSWERS + FAILS(status))[0].id == found
    assert read(WITHOUT_GPU + ON_CPU + FAILS(status) + ANSWERS)[0].id == "engine.cpu-fallback"


def test_a_gpus_memory_is_no_suspect_without_a_gpu():
    assert "memory.vram" in [each.id for each in read(WITH_GPU + ON_GPU + DIED)]
    assert "memory.vram" not in [each.id for each in read(WITHOUT_GPU + ON_CPU + DIED)]


def test_ollamas_search_for_a_driver_is_an_error_only_beside_a_card():
    searched = WITHOUT_GPU + "cudaSetDevice err: 35\n" + ON_CPU + ANSWERS
    assert cause(read(searched)) == "none"
    assert cause(read(f"GPU: NVIDIA GeForce RTX 3060\n{searched}")) == "driver.too-old"


@pytest.mark.parametrize("redraw", ["\x1b[K\x1b[?25h\x1b[?2026l\x1b[?2026h\x1b[?25l\x1b[1G", "\r", ""])
@pytest.mark.parametrize("doing", ["gathering model components", "pulling manifest"])
def test_a_spinner_is_not_a_model_that_repeats_itself(redraw, doing):
    spun = "".join(f"{doing} {frame} {redraw}" for frame in "⠙⠙⠹⠼⠴⠦⠧⠇") + f"{doing} \n"
    assert read(f"{spun}success\n") == ()
    assert cause(read(spun + UNKNOWN)) == "model.unsupported"


def test_garbage_after_a_spinner_still_counts():
    assert cause(read(f">>> Hello\n⠙ ⠹ ⠸ {'G' * 48}\n")) == "engine.wrong-result"


def test_the_installer_is_not_blamed_where_the_engine_finds_no_gpu_either():
    smi = "| NVIDIA-SMI 550.54.14    Driver Version: 550.54.14    CUDA Version: 12.4     |\n"
    installer = f"{smi}WARNING: No NVIDIA/AMD GPU detected. Ollama will run in CPU-only mode.\n"
    assert "install script" in read(installer)[0].summary
    assert not any(
        "install script" in each.summary
        for each in read(installer + "ggml_cuda_init: failed to initialize CUDA: unknown error\n")
    )


def test_a_line_that_is_known_is_not_also_guessed_at():
    assert [each.id for each in read("error: invalid argument: --gpu-layer\n")] == ["input.usage"]


def test_a_models_words_are_not_guessed_to_be_an_error():
    reply = "The program conforms to the\nrequired `solve()` function signature.\n"
    (finding,) = read(f"ollama run m\n>>> Hi, introduce yourself\n{reply}>>> Send a message (/? for help)\n")
    assert finding.severity == "info" and finding.summary.startswith("No failure is in this log.")


def test_a_quantisation_that_finished_is_not_a_load_that_was_cut_off():
    read_in = "llama_model_loader: - type  f16:  211 tensors\n"
    assert read(read_in) and read(f"{read_in}main: quantize time =  5652.29 ms\n") == ()


def test_llama_cpp_pythons_server_gets_its_own_advice():
    (finding,) = read(f"Available chat formats from metadata: chat_template.default\n{UNKNOWN}")
    assert "pip install --upgrade" in finding.fix.text


@pytest.mark.parametrize("before", ['>>> Install complete. Run "ollama" from the command line.', "> ollama run llama3"])
def test_what_only_looks_like_a_question_hides_nothing(before):
    assert read(f"{before}\nunable to open the model store: access is denied\n")[0].id == "model.access"


@pytest.mark.parametrize(
    "later",
    [
        "Error: llama runner process has terminated: exit status 2",
        'level=ERROR source=server.go:1 msg="something unforeseen" error="x y z"',
    ],
)
def test_an_error_that_says_little_does_not_displace_a_known_cause(later):
    assert "qwen9" in read(f"{UNKNOWN}{ANSWERS}{later}\n")[0].summary


def test_a_refused_request_is_no_error_once_the_server_answers():
    refused = (
        "srv operator(): got exception: This server does not support metrics endpoint. Start it with `--metrics`\n"
    )
    assert (cause(read(LISTENS + refused)), cause(read(LISTENS + refused + TIMED))) == ("input.usage", "none")
    assert read(WITH_GPU + ON_GPU + FAILS(400) + ANSWERS) == ()


@pytest.mark.parametrize(
    "refused",
    [
        '{"error":"Unauthorized"}',
        "srv send_error: task id = 3, error: Context size has been exceeded.",
        "srv operator(): got exception: Value is not callable: null at row 49, column 79:",
        "srv operator(): got exception: Unable to generate parser for this template.",
    ],
)
def test_a_key_a_full_context_or_a_template_fails_only_its_own_request(refused):
    answer = "srv log_server_r: request: POST /v1/chat/completions 127.0.0.1 200\n"
    assert cause(read(f"{LISTENS}{refused}\n")) != "none"
    assert cause(read(f"{LISTENS}{refused}\n{answer}")) == "none"


@pytest.mark.parametrize(("unit", "found"), [("ollama", "driver.hang"), ("nfs-server", "none")])
def test_only_an_engine_that_outlives_sigkill_speaks_of_the_gpu(unit, found):
    assert cause(read(f"{unit}.service: Processes still around after SIGKILL. Ignoring.\n")) == found


@pytest.mark.parametrize(
    ("path", "found"),
    [("m/dir", "model.access"), ("/mnt/model.file", "model.corrupt"), (f"hub/blobs/{'4a' * 32}", "model.corrupt")],
)
def test_only_a_name_without_a_suffix_is_taken_for_a_folder(path, found):
    assert cause(read(f"gguf_init_from_reader: failed to read magic\nfailed to load model from {path}\n")) == found


def test_an_adapters_metadata_counts_only_where_the_load_fails():
    adapter = "llama_model_loader: - kv   1: general.type str = adapter\n"
    assert read(adapter + LISTENS + TIMED) == ()
    assert "LoRA" in read(f"{adapter}llama_model_load_from_file_impl: failed to load model\n")[0].summary
