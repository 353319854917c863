"""Where a run goes on, the finding names the part that is most often at fault, and not only the symptom."""

import json

import pytest

from tests.doctor.test_explain import PUBLIC, read

GARBAGE = "GGGGGGGGGGGGGGGGGGGGGGGG\n"
OLD, NEW = "ollama version is 0.9.6\n", "ollama version is 0.10.1\n"
FAST, SLOW = "eval rate: 120.00 tokens/s\n", "eval rate: 80.00 tokens/s\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ollama-12142", "CUDA back end computes this model wrongly on a Jetson"),
        ("llama-cpp-23827", "Vulkan back end computes this model wrongly with the context's cache kept in RAM"),
        ("llama-cpp-12441", "Metal back end computes this model wrongly with flash attention"),
        ("llama-cpp-8328", "Version 3303 is slower than 2568, at 4.36 tokens a second against 6.44"),
        ("koboldcpp-1266", "Version 1.79.1 is slower than 1.78"),
        ("pytorch-1154", "virtual machine, which has no NVIDIA GPU"),
        ("ollama-9753", "more than the GPU has"),
        ("nougat-1", "a build for the CPU"),
    ],
)
def test_a_public_report_is_told_its_failing_part(name, words):
    assert words in read(PUBLIC[name]["input"])[0].summary


@pytest.mark.parametrize(
    ("run", "step"),
    [
        ("llama-server -m a.gguf -fa on -ctk q4_0", "First try an unquantised cache"),
        ("llama-server -m a.gguf --spec-type draft-mtp", "First turn speculative decoding off"),
        ("vllm serve a --dtype float16 --tensor-parallel-size 2", "First load the model as bfloat16"),
        ("ggml_metal_init: allocating\nbuilt with clang for x86_64-apple-darwin23.6.0", "Run it on the CPU"),
        ("import torch\n2x RTX 4090", "Try one GPU"),
    ],
)
def test_the_first_step_against_garbage_fits_the_run(run, step):
    assert read(f"{run}\n{GARBAGE}")[0].fix.text.startswith(step)


def test_a_cut_prompt_is_suspected_before_the_copies_between_pytorchs_gpus():
    run = 'PyTorch version: 2.5.1+cu124\nos.environ["CUDA_VISIBLE_DEVICES"] = "0,1"\n'
    cut = "Token indices sequence length is longer than the specified maximum sequence length\n"
    assert read(run + GARBAGE)[0].fix.text.startswith("Try one GPU")
    assert "outran the context" in read(run + cut + GARBAGE)[0].summary


def test_a_fault_of_the_gpu_is_the_cause_of_garbage_that_follows_it():
    fault = "amdgpu 0000:0b:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:24 vmid:5 pasid:32773)\n"
    assert read(fault + GARBAGE)[0].id == "driver.crash"
    assert read(GARBAGE + fault)[0].id == "engine.wrong-result"


def test_a_stream_of_tokens_is_read_as_one_answer():
    def stream(tokens):
        return "".join(json.dumps({"response": token, "done": False}) + "\n" for token in tokens)

    assert read(stream("#" * 20))[0].id == "engine.wrong-result"
    assert read(stream(["The", " sky", " is", " blue", " as", " air", " scat", "ters", " light"])) == ()


def test_only_a_later_version_of_the_same_app_can_be_slower():
    assert read(NEW + SLOW + OLD + FAST)[0].summary.startswith("Version 0.10.1 is slower than 0.9.6")
    for log in (OLD + SLOW + NEW + FAST, "LM Studio 0.3.20\n" + FAST + NEW + SLOW, OLD + FAST * 30 + NEW + SLOW * 30):
        assert all(finding.id != "engine.bug" for finding in read(log))


@pytest.mark.parametrize(
    ("last", "words"),
    [("Starting to load model a/b...", "downloading"), ("Model loading took 14.53 GiB memory", "compiling")],
)
def test_a_start_of_vllms_that_stops_is_told_by_its_last_step(last, words):
    line = f"INFO 04-27 15:04:57 [gpu_model_runner.py:3467] {last}\n"
    (finding,) = read(line)
    assert finding.severity == "info" and words in finding.summary
    assert read(f"{line}INFO:     Application startup complete.\n") == ()
