"""A failed load or a lack of memory is weighed against the log's other facts."""

import pytest

from doctor.diagnosis.explain import explain_text

TORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 23.68 GiB of "
    "which 9.25 MiB is free. Including non-PyTorch memory, this process has {} memory in use. Of the allocated memory "
    "{} is allocated by PyTorch, and 1.00 MiB is reserved by PyTorch but unallocated.\n"
)
OOM = "allocating 9000.00 MiB on device 0: cudaMalloc failed: out of memory\n"
APU = "  Device 0: AMD Radeon 8060S, gfx1151 (0x1151), VMM: no, Wave Size: 32\n"
CARD = "  Device 0: NVIDIA GeForce RTX 4090, compute capability 8.9, VMM: yes\n"
FOLDER = "C:\\Users\\Gábor>ollama run llava\n"


@pytest.mark.parametrize(
    ("wanted", "own", "pool", "advice"),
    [
        ("20.00 MiB", "3.50 GiB", "3.20 GiB", "Free the GPU first"),
        ("20.00 MiB", "23.60 GiB", "23.10 GiB", "If it fails as it loads, use a smaller model"),
        ("20.00 MiB", "0 bytes", "23.10 GiB", "If it fails as it loads, use a smaller model"),
        ("120.00 GiB", "3.50 GiB", "3.20 GiB", "Use shorter inputs"),
    ],
)
def test_pytorchs_figures_say_what_took_the_memory(wanted, own, pool, advice):
    assert explain_text(TORCH.format(wanted, own, pool))[0].fix.text.startswith(advice)


@pytest.mark.parametrize(("gpus", "shared"), [(APU, True), ("CPU: Ryzen 7 with Radeon 780M\n" + CARD, False)])
def test_a_ryzens_graphics_count_only_where_there_is_no_card(gpus, shared):
    first = explain_text(gpus + OOM)[0]
    assert first.id == "memory.vram"
    assert ("pages_limit" in first.fix.text) is shared


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mmproj-model-f16.gguf", "--mmproj"),
        ("model-00002-of-00003.gguf", "-00001-of-"),
        ("flux1-dev-Q4_0.gguf", "language model"),
        ("model-00001-of-00003.gguf", "newer than the engine"),
    ],
)
def test_the_name_of_a_file_that_fails_may_say_why(name, advice):
    assert advice in explain_text(f"ValueError: Failed to load model from file: models/{name}\n")[0].fix.text


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("error: Failed to load CLIP model from C:\\Users\\G\n", "model.access"),
        (OOM + "error: Failed to load CLIP model from C:\\Users\\G\n", "memory.vram"),
        ("success\n", None),
    ],
)
def test_a_folder_beyond_ascii_counts_only_where_nothing_else_explains_a_failure(rest, cause):
    assert next((finding.id for finding in explain_text(FOLDER + rest)), None) == cause


def test_a_conversion_that_succeeds_is_no_fault():
    assert not explain_text("INFO:hf-to-gguf:Loading model: model\nINFO:hf-to-gguf:Model successfully exported\n")


def test_a_failed_look_for_updates_does_not_explain_a_dead_runner() -> None:
    lookup = 'level=WARN msg="failed to check for update: dial tcp: lookup ollama.com: no such host"\n'
    assert explain_text(lookup)[0].id == "network.failed"
    assert explain_text(f"{lookup}Error: llama runner process has terminated: exit status 2\n")[0].id.startswith(
        "engine."
    )
