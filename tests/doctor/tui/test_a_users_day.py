"""From a model in ollama's store to a chat, a second model and a stop: a real engine, in a terminal of 80 by 24."""

import json

import gguf
import openai
import pytest

from engine.models.gguf.writer import held, write_gguf
from engine.proving import tiny, tiny_network
from tests.doctor.tui.test_terminal import Terminal
from tests.support.apps import contents, ollama_model, put
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.ports import spare_port
from tests.support.serving import end_leftovers, leftovers

pytestmark = pytest.mark.real


@pytest.fixture
def user(tmp_path, tiny_model, doctor_home):
    """Their home. The chat model gives its known answer only through the template and parameters in its manifest."""
    home, tensors = tmp_path / "user", [held(each.name, each.data) for each in gguf.GGUFReader(tiny_model).tensors]
    write_gguf(tmp_path / "embed", "llama", tiny_network.metadata() | {".pooling_type": 1}, tensors)
    write_gguf(tmp_path / "lacking", "llama", tiny_network.metadata(), tensors[1:])
    recipe = {"template": b"{{ .System }}", "system": tiny.PROMPT.encode()}
    recipe["params"] = json.dumps({"num_predict": 8, "top_k": 1}).encode()
    for name, layers in {
        "an-embedder/latest": {"model": (tmp_path / "embed").read_bytes()},
        "talker/1b": {"model": tiny_model.read_bytes(), **recipe},
    }.items():
        ollama_model(home / ".ollama/models", name, **layers)
    put(home / ".lmstudio/models/pub/Other-GGUF/Other-F16.gguf", tiny_model.read_bytes())
    put(home / ".lmstudio/models/pub/Lacking-GGUF/Lacking-F16.gguf", (tmp_path / "lacking").read_bytes())
    preload("ollama", doctor_home)
    yield home
    end_leftovers(doctor_home)


def test_setup_chat_detach_add_switch_and_stop(user, cli, hub, tmp_path, doctor_home):
    env, port, before = stand_in_driver(tmp_path, []) | {"HOME": str(user)}, spare_port(), contents(user)
    answer = tiny.expected_answer()[:8]
    terminal = Terminal(["--port", port, "--engine", "ollama"], env, controlling=True)
    try:
        for seen, typed in (
            ("continue", b"\r"),
            ("--model talker:1b", b"\r"),
            ("Go on?", b"\r"),
            ("copy", b"t"),
            ("send", b"Hello\r"),
            (f"{answer} ", b"\x1b"),  # With no cursor after it, the answer is whole.
            ("Endpoint", b"d"),
        ):
            terminal.wait_for(seen, then=typed)
            terminal.output = terminal.output.partition(seen.encode())[2]
        code, printed = terminal.finish()
    finally:
        terminal.process.kill()
        terminal.process.wait()
        terminal.close()
    assert (code, "talker-1b goes on serving" in printed) == (0, True), printed

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")

    def served():
        return {model.id.removesuffix(":latest") for model in client.models.list()}

    assert (cli("add", "an-embedder", env=env).code, served()) == (0, {"talker-1b", "an-embedder"})
    failed = cli("serve", "--detach", "--model", "lacking", "--json", env=env)
    assert (failed.code, failed.json["findings"][-1]["id"]) == (1, "server.restored")
    assert cli("chat", "--model", "talker:1b", "Hello", env=env).out == f"{answer}\n"
    assert (cli("serve", "--detach", "--model", "other", env=env).code, served()) == (0, {"other", "an-embedder"})
    assert len(client.embeddings.create(model="an-embedder", input="one").data[0].embedding) == tiny_network.WIDTH
    reply = client.chat.completions.create(model="other", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert reply.usage.completion_tokens == 2

    assert (cli("stop", env=env).code, leftovers(doctor_home, seconds=10)) == (0, [])
    assert (contents(user), hub.requests) == (before, [])
    blobs = doctor_home.glob("engine-data/**/blobs/*")
    assert [blob for blob in blobs if not blob.is_symlink() and blob.read_bytes().startswith(b"GGUF")] == []
