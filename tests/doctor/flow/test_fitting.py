"""Which of the bundled engines a request and its model get, and that no model is fetched on a guess."""

import json

import pytest
from msgspec.structs import replace

from doctor.flow.events import Noted, Selected, Trying
from doctor.flow.fitting import refusal, selection_for, unsupported
from doctor.flow.recommending import recommendation
from doctor.flow.record import Record
from doctor.flow.request import Listening, Request
from engine.proving.tiny import write_tiny_model
from feed.binaries.read import opened, read_binary
from feed.match.selection import select
from feed.trust import registry
from tests.support.binaries import compile_c
from tests.support.hub import Hub
from tests.support.models import FAMILIES, MODELS
from tests.support.offers import computer, machine, offer

BUNDLED = registry.load("bundled").offers
SMALL = FAMILIES["smollm"].models[0]
GEMMA_4 = next(model for model in MODELS.values() if model.id.startswith("gemma-4-26b-a4b"))
KEY = Listening(api_key="secret")


def recommended(family, host, **asked):
    request = Request(family=family, **asked)
    advised = recommendation(family, selection_for(BUNDLED, host, request, None).candidates, host, request.wish)
    (model,) = [choice.model for choice in advised.choices if choice.recommended]
    return model, selection_for(BUNDLED, host, request, model).selected, advised.passed_over


@pytest.mark.parametrize(
    ("asked", "model", "why"),
    [
        ({"flags": ("--temp", "0.6")}, SMALL, "flags"),
        ({"listening": KEY}, SMALL, "API key"),
        ({"listening": KEY, "serve": False}, SMALL, "API key"),
        ({}, replace(SMALL, shards=2), "split"),
        ({}, replace(SMALL, shape=replace(SMALL.shape, embeds=True)), "embeddings"),
    ],
)
def test_with_no_gpu_ollama_serves_unless_the_request_needs_llama_cpp(asked, model, why):
    plain = selection_for(BUNDLED, computer(), Request(), SMALL)
    assert (plain.selected.offer.package.engine, plain.findings) == ("ollama", ())
    selection = selection_for(BUNDLED, computer(), Request(**asked), model)
    (warning,) = selection.findings
    assert (selection.selected.offer.package.engine, warning.id) == ("llama.cpp", "engine.slow-build")
    assert why in warning.evidence[0]


def test_an_engine_that_was_named_and_cannot_check_a_key_is_refused_only_if_it_is_to_serve():
    request = Request(engine="ollama", listening=KEY)
    failure = refusal(selection_for(BUNDLED, computer(), request, None), computer())
    assert (failure.exit_code, failure.finding.id) == (2, "input.usage") and "API key" in failure.finding.summary
    assert selection_for(BUNDLED, computer(), replace(request, serve=False), None).selected


def test_a_model_that_no_cuda_build_knows_goes_to_vulkan_or_is_refused():
    chosen = selection_for(BUNDLED, computer("RTX 4090 24GB"), Request(), GEMMA_4).selected
    assert (chosen.offer.package.version, chosen.gpus, chosen.unsure) == ("9222", (0,), False)
    (finding,) = selection_for(BUNDLED, computer("RTX 4090 24GB", wsl=True), Request(), GEMMA_4).findings
    assert finding.id == "model.unsupported" and "--allow-cpu" in finding.fix.text


@pytest.mark.parametrize("family", ["deepseek", "gemma", "qwen"])
@pytest.mark.parametrize(
    ("host", "asked"),
    [
        (computer(gigabytes=128), {"engine": "ollama"}),
        (computer("RTX 4090 24GB", gigabytes=128), {"engine": "ollama"}),
        (computer("RTX 4090 24GB", gigabytes=128), {}),
    ],
)
def test_a_recommended_model_is_one_that_its_engine_lists(family, host, asked):
    model, chosen, _ = recommended(family, host, **asked)
    assert model.shape.architecture in chosen.offer.package.needs.model_archs
    assert bool(chosen.gpus) == host.has_gpu


def test_the_better_model_takes_any_gpu_engine_and_is_otherwise_passed_over_with_a_reason():
    model, chosen, passed_over = recommended("gemma", computer("RTX 4090 24GB"))
    assert (model.shape.architecture, chosen.offer.package.needs.backend, passed_over) == ("gemma4", "vulkan", None)
    older, chosen, passed_over = recommended("gemma", computer("RTX 4090 24GB", wsl=True), allow_cpu=True)
    assert (older.shape.architecture, chosen.offer.package.needs.backend) == ("gemma3", "cuda")
    assert "Gemma 4" in passed_over and "gemma4" in passed_over and "of 2026-" in passed_over


@pytest.mark.parametrize(
    ("version", "loaded"),
    [("9222", False), ("b9492", False), ("9493", True), ("12651", True), ("0.3.0", True), ("0", True)],
)
def test_a_build_that_knows_the_architecture_may_still_be_too_old(version, loaded):
    build = offer("sm_89", version, model_archs=("gemma4",))
    refusal = unsupported(build, MODELS["gemma-4-12b:q4_k_m"])
    assert refusal is None if loaded else "llama.cpp 9493 or later" in refusal.summary


def test_a_model_that_needs_a_newer_build_is_passed_over_with_that_reason():
    model, _, passed_over = recommended("gemma", computer("RTX 3060 12GB", gigabytes=8))
    assert (model.name, "llama.cpp 9493 or later" in passed_over) == ("gemma-3-12b", True)


def test_files_made_for_ds4_go_to_ds4_alone():
    model = MODELS["deepseek-v4.1-flash-ds4:q2"]
    assert "made for ds4" in unsupported(offer("sm_89", "12651", model_archs=("deepseek41",)), model).summary
    assert unsupported(offer("sm_89", engine="ds4"), model) is None


@pytest.mark.parametrize(
    ("keys", "known", "expected"),
    [
        (["deepseek4.block_count"], ("deepseek4",), "deepseek-v4-flash"),
        (
            ["deepseek4.block_count", "deepseek41.engram.encoding", "later.block_count"],
            ("deepseek4", "deepseek41", "later"),
            "deepseek-v4.1-flash-ds4",
        ),
    ],
)
def test_ds4_gets_v41_only_if_its_program_knows_it(tmp_path, keys, known, expected):
    source = f"const char *keys[] = {{{', '.join(map(json.dumps, ['', *keys]))}}}; int main() {{ return 0; }}"
    with opened(compile_c(tmp_path / "ds4-server", source, shared=False), "ds4-server") as program:
        assert read_binary(program, "bin/ds4-server").model_archs == known
    host, request = computer("B200 180GB", gigabytes=256), Request()
    candidates = selection_for([offer("sm_100", engine="ds4", model_archs=known)], host, request, None).candidates
    advised = recommendation("deepseek", candidates, host, request.wish)
    assert [choice.model.name for choice in advised.choices if choice.recommended] == [expected]


def test_a_package_that_failed_its_proofs_takes_its_warnings_with_it():
    selection = select([offer("sm_89", "2"), offer("sm_89", "1")], machine("RTX 4090", "GTX 1080"))
    first, second = selection.candidates
    record = Record()
    for event in (Selected(selection), *map(Noted, first.warnings), Trying(second), *map(Noted, second.warnings)):
        record.add(event)
    assert [finding.summary.split(" uses")[0] for finding in record.findings(None)] == ["llama.cpp 1 x"]


def test_an_engine_that_lists_no_architectures_is_asked_before_the_model_is_fetched(site, tmp_path):
    site.publish("1", fault="unknown-architecture", when="serving")
    model = next(model for model in FAMILIES["qwen"].models if model.shape.architecture == "qwen3")
    write_tiny_model(tmp_path / "qwen3.gguf", architecture="qwen3")
    with Hub(tmp_path) as hub:
        hub.publish(model, tmp_path / "qwen3.gguf")
        refused = site.setup("--model", model.id, "--no-serve", env=hub.env)
    assert (refused.code, refused.errors) == (1, ["model.unsupported"]), refused
    assert "it is asked before the model is fetched" in refused.err
    assert "probe.gguf" in " ".join(site.last_run["arguments"])
    assert list(hub.cache.rglob("*.gguf")) == []
