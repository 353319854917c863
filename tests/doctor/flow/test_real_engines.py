"""The whole job with no configuration: the bundled feed, a real CPU engine and the real SmolLM2."""

import signal

import openai
import pytest
import requests

from engine.models.gguf.writer import held, write_gguf
from engine.proving import tiny, tiny_network
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def capital_of_france(report):
    client = openai.OpenAI(base_url=report["endpoint"]["url"], api_key="unused")
    assert [model.id.removesuffix(":latest") for model in client.models.list()] == [report["endpoint"]["model"]]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(
        model=report["endpoint"]["model"], messages=messages, temperature=0, max_tokens=12
    )
    return reply.choices[0].message.content


def adds_and_drops_an_embedding_model(cli, tmp_path, endpoint, env):
    path = tmp_path / "embed #1.gguf"
    weights = tiny_network.tuned_weights(0, tiny.PROMPT, tiny.expected_answer(), tiny.MARGIN)
    write_gguf(path, "llama", tiny_network.metadata() | {".pooling_type": 1}, [held(*each) for each in weights.items()])
    touched = path.stat().st_mtime_ns
    client = openai.OpenAI(base_url=endpoint["url"], api_key="unused")

    def names():
        return {model.id.removesuffix(":latest") for model in client.models.list()}

    added = cli("add", path, "--name", "embed", "--context", "256", "--json", env=env)
    assert (added.code, names()) == (0, {endpoint["model"], "embed"}), added
    first, second = (each.embedding for each in client.embeddings.create(model="embed", input=["one", "two"]).data)
    assert len(first) == len(second) and first != second
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=endpoint["model"], messages=question, temperature=0, max_tokens=8)
    assert "Paris" in reply.choices[0].message.content
    assert (cli("drop", "embed", env=env).code, names()) == (0, {endpoint["model"]})
    assert path.stat().st_mtime_ns == touched


@pytest.mark.parametrize(("engine", "choice"), [("llama.cpp", ["--engine", "llama.cpp"]), ("ollama", [])])
def test_setup_serves_smollm_and_serve_does_so_again_offline(cli, tmp_path, doctor_home, engine, choice):
    preload(engine, doctor_home)
    # A driver with no card keeps this test on the CPU on a developer's GPU machine too.
    no_gpu = stand_in_driver(tmp_path, [])
    with cli.started(
        "setup", "--family", "smollm", "--yes", *choice, "--port", spare_port(), "--json", env=no_gpu
    ) as setup:
        report = setup.report(seconds=800)
        assert (report["selected"]["engine"], report["selected"]["trust"]) == (engine, "signed")
        assert "Paris" in report["answer"]["text"]
        assert "Paris" in capital_of_france(report)
        assert setup.stop(signal.SIGINT).code == 0
    assert leftovers(doctor_home) == []

    closed = f"http://127.0.0.1:{spare_port()}"
    with cli.started("serve", "--json", env=no_gpu | {"HTTPS_PROXY": closed, "HF_HUB_OFFLINE": "1"}) as serve:
        report = serve.report()
        assert "Paris" in capital_of_france(report)
        adds_and_drops_an_embedding_model(cli, tmp_path, report["endpoint"], no_gpu)
        assert serve.stop(signal.SIGTERM).code == 0
    assert leftovers(doctor_home) == []


def test_flags_and_a_key_after_a_plain_setup_bring_llama_cpp(cli, tmp_path, doctor_home, tiny_model):
    for engine in ("ollama", "llama.cpp"):
        preload(engine, doctor_home)
    no_gpu = stand_in_driver(tmp_path, [])

    def engines():
        status = cli("status", "--json").json
        return [status[role] and status[role]["engine"] for role in ("active", "previous")]

    assert cli("setup", "--model", tiny_model, "--yes", "--no-serve", env=no_gpu).code == 0
    assert engines() == ["ollama", None]
    refused = cli("add", tiny_model, "--name", "second", "--json", "--", "--temp", "0.6", env=no_gpu)
    assert (refused.code, len(cli("status", "--json").json["models"])) == (2, 1)
    planned = cli("setup", "--dry-run", "--json", "--yes", "--", "--temp", "0.6", env=no_gpu).json
    assert (planned["selected"]["engine"], planned["plan"]["model"]["id"]) == ("llama.cpp", str(tiny_model))

    asked = ("--port", spare_port(), "--api-key", "secret", "--", "--temp", "0.6")
    with cli.started("serve", "--json", *asked, env=no_gpu) as serve:
        url = serve.report()["endpoint"]["url"]
        assert chat(url, tiny.PROMPT, key="secret", max_tokens=tiny.TOKENS).strip() == tiny.expected_answer()
        with pytest.raises(requests.HTTPError, match="401"):
            chat(url)
        ended = serve.stop(signal.SIGTERM)
    assert ended.code == 0 and "ollama takes no flags after `--`, so llama.cpp is set up" in ended.err
    assert engines() == ["llama.cpp", "ollama"]
    assert cli("status", "--json").json["active"]["flags"] == []
