"""The written models and the plan, held against the real llama-server."""

import contextlib
import os
import re
import subprocess
import time

import pytest
import requests

from engine.adapters.base import Launch
from engine.adapters.endpoint import LOOPBACK, Endpoint
from engine.adapters.llama_cpp import LlamaCpp
from engine.models.fetch import fetch, missing_bytes
from engine.models.hub.outline import outline
from engine.models.memory.job import Job
from engine.models.memory.plan import plan, plan_job
from engine.models.memory.settings import Settings
from engine.models.resolve import resolve
from engine.proving import tiny as tiny_model
from engine.serving.runtime import Runtime
from engine.serving.sizing import ask_engine
from feed.base.progress import silent
from feed.hardware.target import Target
from tests.engine.models import generated
from tests.support.engines import cpu_engine
from tests.support.hub import split_gguf
from tests.support.materials import cached
from tests.support.ports import spare_port

pytestmark = pytest.mark.real


@contextlib.contextmanager
def serving(model, log, context=512):
    port = spare_port()
    options = f"--port {port} -c {context} -np 1 -t 1 -lv 4 --fit off --no-warmup".split()
    with log.open("wb") as stream:
        server = subprocess.Popen(
            [cpu_engine() / "bin/llama-server", "-m", model, *options], stdout=stream, stderr=stream
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while not _is_ready(url):
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            time.sleep(0.05)
        yield lambda route, **body: requests.post(url + route, json={"temperature": 0, **body}, timeout=200).json()
    finally:
        server.kill()
        server.wait()


def _is_ready(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=30).ok


def chat(post, question, tokens):
    reply = post("/v1/chat/completions", messages=[{"role": "user", "content": question}], max_tokens=tokens)
    return reply["choices"][0]["message"]["content"]


@pytest.fixture
def smollm(monkeypatch):
    def convert(folder):
        monkeypatch.setenv("DOCTOR_HOME", str(folder))
        return fetch(resolve("smollm2-135m", None))

    return convert(cached("smollm-home-1", convert))


def test_smollm_answers_through_its_chat_template_and_needs_no_network_again(smollm, tmp_path, monkeypatch):
    with serving(smollm, tmp_path / "log") as post:
        assert "Paris" in chat(post, "What is the capital of France?", 12)
    monkeypatch.setitem(os.environ, "HF_HUB_OFFLINE", "1")
    listed = resolve("smollm2-135m", "smollm")
    assert (missing_bytes(listed), fetch(listed)) == (0, smollm)
    assert listed.shape.weights == pytest.approx(resolve(str(smollm), None).shape.weights, rel=0.001)


def test_the_tiny_model_gives_its_answer_with_the_margin_even_in_shards(tiny, tmp_path):
    with serving(split_gguf(tiny, tmp_path / "tiny.gguf", 3)[0], tmp_path / "log") as post:
        raw = post("/completion", prompt=tiny_model.PROMPT, n_predict=tiny_model.TOKENS, n_probs=2)
        assert raw["content"] == chat(post, tiny_model.PROMPT, tiny_model.TOKENS) == tiny_model.expected_answer()
        for step in raw["completion_probabilities"]:
            best, second = step["top_logprobs"]
            assert best["logprob"] - second["logprob"] == pytest.approx(tiny_model.MARGIN, rel=0.1)
        other = post("/completion", prompt="Grüße 世界\n", n_predict=200, temperature=1, seed=1)["content"]
        assert re.fullmatch("[A-Za-z0-9]{200}", other)


def assert_planned_as_logged(path, context, log):
    with serving(path, log, context):
        text = log.read_text(errors="replace")

    def logged(kinds):
        return sum(float(found) for found in re.findall(rf"(?:{kinds}) buffer size = +([0-9.]+) MiB", text)) * 2**20

    planned = plan(resolve(str(path), None), Target(platform="linux-x86_64"), Settings(context=context, slots=1))
    assert planned.weights == pytest.approx(logged("model"), rel=0.01)
    assert planned.kv_cache == pytest.approx(logged("KV|RS"), rel=0.01)
    assert planned.buffers > logged("compute|output")


@pytest.mark.parametrize("context", [1000, 8192])
def test_the_plan_of_smollm_is_what_the_engine_allocates(smollm, context, tmp_path):
    assert_planned_as_logged(smollm, context, tmp_path / "log")


@pytest.mark.parametrize("kind", ["moe", "mla", "mla_before_support", "sliding_window", "hybrid"])
def test_the_plan_of_a_generated_model_is_what_the_engine_allocates(kind, tmp_path):
    getattr(generated, kind)(tmp_path / "model.gguf")
    for context in (700, 16384):
        assert_planned_as_logged(tmp_path / "model.gguf", context, tmp_path / "log")


def test_the_real_server_sizes_a_hub_model_from_its_header_alone(hub, tmp_path):
    generated.hybrid(tmp_path / "model.gguf")
    hub.add("some/model", {"model-Q4_K_M.gguf": (tmp_path / "model.gguf").read_bytes()})
    model, adapter, program = resolve("some/model", None), LlamaCpp(), cpu_engine() / "bin/llama-server"
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    job = Job(model, Target(platform="linux-x86_64"), adapter.build("", usage))
    planned = plan_job(job, Settings(context=32768, key_type="q8_0", value_type="q8_0"))
    runtime = Runtime(None, adapter, program, dict(os.environ), ())
    with outline(model, silent) as path:
        launch = Launch(
            program=program,
            usage=usage,
            env=runtime.env,
            backend="cpu",
            gpu_count=0,
            model=path,
            model_name="model",
            plan=planned,
            endpoint=Endpoint(LOOPBACK, spare_port()),
            data=tmp_path,
        )
        told = ask_engine(runtime, launch, tmp_path / "log", silent)
    assert hub.served < model.size / 20
    assert planned.weights + planned.kv_cache < told.ram < planned.ram
