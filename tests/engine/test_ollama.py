"""ollama from 0.30 on, which carries a llama-server and rewrites the models that it is told to create."""

import hashlib
import json
import os
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from engine.adapters.base import Launch
from engine.adapters.endpoint import LOOPBACK, Endpoint
from engine.adapters.ollama import Ollama
from engine.adapters.ollama_store import manifest_path
from engine.models.found.inventory import in_ollama_store
from engine.models.found.ollama import recipe_of
from engine.models.gguf.local import local_model
from engine.models.memory.plan import plan
from engine.proving.tiny import write_tiny_model
from engine.serving.process import started
from feed.base.failures import Failure
from feed.hardware.target import Target
from feed.sources.gather import gather
from tests.support.apps import contents, ollama_model
from tests.support.binaries import compile_c
from tests.support.hub import split_gguf
from tests.support.own_model_engines import script
from tests.support.ports import spare_port
from tests.support.stand_in_engine import engine_runs


@pytest.fixture
def launch(tmp_path):
    program = script(tmp_path / "ollama" / "bin" / "ollama", "ollama_server.py", tmp_path)
    script(tmp_path / "ollama" / "lib" / "ollama" / "llama-server", "ollama_server.py", tmp_path)
    write_tiny_model(tmp_path / "tiny.gguf")
    model = local_model(split_gguf(tmp_path / "tiny.gguf", tmp_path / "shards" / "tiny.gguf", 2)[0])
    return Launch(
        program=program,
        usage="",
        env=dict(os.environ),
        backend="cpu",
        gpu_count=0,
        model=tmp_path / "shards" / os.path.basename(model.path),
        model_name="tiny",
        plan=plan(model, Target(platform="linux-x86_64"), build=Ollama().build("0.33.0")),
        endpoint=Endpoint(LOOPBACK, 0),
        data=tmp_path / "data",
    )


def load(launch):
    launch = replace(launch, endpoint=Endpoint(LOOPBACK, spare_port()))
    command = Ollama().command(launch)
    with started([str(launch.program), *command.arguments], command.env, launch.data / "log") as process:
        while not launch.endpoint.answers(Ollama.ready_path):
            process.require_alive()
            time.sleep(0.02)
        Ollama().load(launch)


def test_shards_are_joined_once_and_keep_their_own_template(launch, tmp_path):
    load(launch)
    load(launch)
    (run,) = engine_runs(tmp_path)
    assert list(run["create"]["files"]) == ["tiny-00001-of-00002.gguf", "tiny-00002-of-00002.gguf"]
    assert ("template" in run["create"], run["env"]["OLLAMA_GO_TEMPLATE"]) == (False, "0")
    assert run["env"]["LLAMA_ARG_CACHE_RAM"] == str(launch.settings.prompt_cache_mib)


def test_one_file_is_linked_and_a_model_of_ollamas_keeps_its_recipe(launch, tmp_path):
    theirs, weights = tmp_path / "theirs", (tmp_path / "tiny.gguf").read_bytes()
    parameters = json.dumps({"temperature": 0.2, "num_ctx": 99999, "main_gpu": 1}).encode()
    ollama_model(theirs, "a-base/latest", model=weights)
    manifest = ollama_model(theirs, "pirate/latest", model=weights, system="Sé un pirata".encode(), params=parameters)
    model, before = in_ollama_store(manifest), contents(theirs)

    def recipe_after(launch):
        load(launch)
        written = manifest_path(launch.data / "models", "tiny")
        assert Path(in_ollama_store(written).path).resolve() == launch.model
        return recipe_of(written, hashlib.sha256(weights).hexdigest())

    own = replace(launch, model=Path(model.path), manifest=Path(model.manifest))
    recipe, planned = recipe_after(own), {"num_ctx": launch.plan.context, "num_gpu": 0}
    assert (recipe.texts, recipe.parameters) == ({"system": "Sé un pirata".encode()}, {"temperature": 0.2} | planned)
    assert "OLLAMA_GO_TEMPLATE" not in Ollama().command(own).env
    assert (engine_runs(tmp_path), contents(theirs)) == ([], before)

    ollama_model(theirs, "pirate/latest", model=b"other weights", system=b"Not for these")
    recipe = recipe_after(own)
    assert (recipe.texts, recipe.parameters, recipe.config["model_family"]) == ({}, planned, "llama")


def test_an_early_one_is_known_by_its_files_and_refuses_shards(launch, tmp_path):
    (tmp_path / "ollama" / "lib" / "ollama" / "llama-server").unlink()
    with pytest.raises(Failure, match="split over several files"):
        Ollama().command(launch)


def test_only_joining_shards_takes_disk(launch, tmp_path):
    models = map(local_model, (launch.model, tmp_path / "tiny.gguf"))
    assert [Ollama().own_disk(model, "0.30.0") / model.size for model in models] == [2, 0]


@pytest.mark.parametrize("checkout", [False, True])
def test_its_own_llama_server_is_not_a_second_build(launch, tmp_path, checkout):
    folder = tmp_path / "ollama"
    compile_c(folder / "lib" / "ollama" / "llama-quantize", "int main(void) { return 0; }", shared=False)
    if checkout:
        (folder / "go.mod").touch()
    gather(folder, tmp_path / "copy")
    kept = {path.relative_to(tmp_path / "copy").as_posix() for path in (tmp_path / "copy").rglob("*") if path.is_file()}
    assert kept >= {"bin/ollama", "lib/ollama/llama-server", "lib/ollama/llama-quantize"}
