"""`setup` through the real command line, on a stand-in driver with stand-in engines."""

import signal
import socket
import tarfile
from zipfile import ZipFile

import numpy
import pytest
from msgspec.structs import replace

from engine.models.gguf.writer import held, write_gguf
from tests.support.disks import own_disk
from tests.support.hub import Hub
from tests.support.lab import stand_in_driver
from tests.support.models import FAMILIES
from tests.support.serving import chat, leftovers
from tests.support.stand_in_engine import stand_in_package
from tests.support.web import serve


def steps(report):
    return [step["step"] for step in report["steps"]]


def warnings(report):
    return [finding["id"] for finding in report["findings"] if finding["severity"] == "warning"]


def test_deepseek_is_fetched_from_the_hub_and_served_from_the_gpu(site, tmp_path, doctor_home):
    site.publish("1", ["sm_86"])
    with Hub(tmp_path) as hub:
        planned = site.setup("--family", "deepseek", "--dry-run", env=hub.env).json["plan"]
        assert (planned["memory"]["kind"], hub.requests) == ("gpu", [])
        hub.publish(next(model for model in FAMILIES["deepseek"].models if model.id == planned["model"]["id"]))

        with site.started("setup", "--family", "deepseek", "--feed", "local", "--yes", env=hub.env) as setup:
            report = setup.report()
            assert report["selected"]["verdict"] == "compatible"
            assert steps(report) == ["unpack", "smoke", "prove", "model", "start"]
            assert report["endpoint"]["url"] == f"http://127.0.0.1:{site.port}/v1"
            assert report["answer"]["text"] == chat(report["endpoint"]["url"]) == "It is Paris."
            assert site.run("status").json["servers"][0]["pid"] == setup.process.pid
            stopped = setup.stop(signal.SIGINT)
    assert (stopped.code, stopped.json) == (0, report)
    assert "--device CUDA0" in " ".join(site.last_run["arguments"])
    assert leftovers(doctor_home) == []


def test_case_3_a_card_that_nothing_fits_is_refused_before_any_download(site, tmp_path):
    site.plug_in("sm_75")
    site.publish("1", ["sm_86", "sm_120", "compute_120"])
    with serve(site.feed.folder) as web, Hub(tmp_path) as hub:
        site.feed.add("remote", web.url)
        refused = site.run("setup", "--family", "deepseek", "--feed", "remote", "--yes", env=hub.env)
        assert (refused.code, refused.errors, refused.json["selected"]) == (1, ["arch.no-kernel-image"], None)
        assert "RTX 30" in str(refused.json["findings"][0])
        assert (web.sent(".tar.gz"), hub.requests) == (0, [])


def test_case_3_a_local_build_needs_explicit_consent_and_ignores_a_foreign_projector(site, tmp_path):
    build = stand_in_package(tmp_path, "own", ["sm_86", "sm_89"])
    models = tmp_path / "models"
    models.mkdir()
    (models / "model.gguf").write_bytes(site.model.read_bytes())
    (models / "mmproj-other-F16.gguf").write_bytes(b"GGUF")
    command = ["setup", "--package", build, "--model", models, "--yes", "--no-serve"]

    refused = site.run(*command)
    assert (refused.code, refused.errors, site.versions) == (3, ["trust.unsigned"], [None, None])
    accepted = site.run(*command, "--allow-unsigned")
    assert (accepted.code, accepted.json["selected"]["verdict"]) == (0, "native")
    assert site.run("status").json["active"]["trust"] == accepted.json["selected"]["trust"] == "local"


def test_a_model_that_cannot_fit_is_refused_before_any_download(site, tmp_path, doctor_home):
    site.publish("1")
    largest = max(FAMILIES["deepseek"].models, key=lambda model: model.size)
    with Hub(tmp_path) as hub:
        refused = site.setup("--model", largest.id, env=hub.env)
        assert (refused.code, hub.requests) == (1, [])
    assert refused.errors[0] in ("memory.host", "memory.disk")
    assert not (doctor_home / "installs").exists()


def test_each_failed_package_says_why_and_the_next_is_tried(site):
    site.publish("1")
    faults = ["missing-library", "no-device", "cpu-fallback", "wrong-on-gpu", "wrong", "exit"]
    for version, fault in enumerate(reversed(faults), 2):
        site.publish(str(version), fault=fault)
    report = site.setup("--engine-only").json
    assert warnings(report) == [
        "loader.missing-library",
        *["engine.cpu-fallback"] * 2,
        *["engine.wrong-result"] * 2,
        "engine.failed",
    ]
    assert report["selected"]["version"] == "1"
    assert [each["reason"] for each in report["rejected"]] == ["failed its proofs"] * 6
    assert len(site.run("status").json["installs"]) == 1


@pytest.mark.parametrize(
    ("fault", "when", "cause"),
    [("wrong-on-gpu", "proof", "engine.wrong-result"), ("cpu-fallback", "serving", "engine.cpu-fallback")],
)
def test_a_failed_step_leaves_the_previous_install_as_it_was(site, doctor_home, fault, when, cause):
    old = site.publish("1")
    site.install()
    before = (doctor_home / "state.json").read_bytes()
    site.feed.revoke(old)
    site.publish("2", fault=fault, when=when)
    failed = site.setup("--model", site.model)
    assert (failed.code, failed.errors) == (1, [cause])
    assert (doctor_home / "state.json").read_bytes() == before
    assert leftovers(doctor_home) == []


def test_a_refused_model_leaves_the_previous_install_as_it_was(site, tmp_path):
    site.publish("1")
    site.install()
    site.publish("2")
    model = FAMILIES["deepseek"].models[0]
    with Hub(tmp_path) as hub:
        hub.publish(model, refused=True)
        failed = site.setup("--model", model.id, env=hub.env)
    assert (failed.code, failed.errors, site.versions) == (1, ["model.access"], ["1", None])


def test_a_driver_that_computes_nothing_fails(site, doctor_home):
    site.plug_in({"card": "sm_89", "computes": "nothing"})
    site.publish("1")
    failed = site.setup("--engine-only")
    assert (failed.code, failed.errors) == (1, ["kernel.wrong-result"])
    assert not (doctor_home / "installs").exists()


def test_the_smoke_test_runs_in_the_engines_environment(site, tmp_path):
    site.plug_in({"card": "sm_89", "computes": "nothing"})
    shipped = next((tmp_path / "stand-in-driver" / "lib").glob("libcuda.so.1")).read_bytes()
    site.plug_in("sm_89")
    site.publish("1", files={"lib/libcuda.so.1": shipped})
    failed = site.setup("--engine-only")
    assert (failed.code, failed.errors, site.versions) == (1, ["kernel.wrong-result"], [None, None])


def test_the_cpu_needs_consent_only_where_there_is_a_gpu(site):
    site.publish("1", [])
    refused = site.setup("--engine-only")
    assert refused.code == 1
    assert "--allow-cpu" in refused.json["findings"][0]["fix"]["text"]
    hidden = site.setup("--engine-only", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (hidden.code, hidden.errors) == (1, ["device.hidden"])
    assert site.setup("--engine-only", "--allow-cpu").json["selected"]["verdict"] == "cpu"
    site.plug_in()
    assert site.setup("--engine-only").json["selected"]["verdict"] == "cpu"


def test_the_engine_gets_the_cure_and_its_ptx_is_compiled_ahead(site):
    site.plug_in("sm_90", foreign_jit="550.54.14")
    site.publish("1", ["compute_80"])
    report = site.install().json
    assert (report["selected"]["verdict"], warnings(report)) == ("jit", ["jit.mismatch"])
    assert steps(report) == ["probe", "unpack", "smoke", "prove", "model", "precompile"]
    cure = report["findings"][0]["fix"]["env"]["LD_LIBRARY_PATH"]
    assert site.last_run["env"]["LD_LIBRARY_PATH"].endswith(cure)
    assert "precompile" not in steps(site.install().json)


def test_a_broken_jit_leaves_machine_code_usable(site):
    site.plug_in("sm_89", parts=["cuda", "nvml"])
    site.publish("1")
    site.publish("2", ["compute_80"])
    report = site.setup("--engine-only").json
    assert (report["selected"]["version"], warnings(report)[0]) == ("1", "jit.mismatch")


def test_a_package_that_covers_some_gpus_gets_only_those(site):
    site.plug_in("sm_61", "sm_89")
    site.publish("1")
    report = site.setup("--engine-only").json
    assert warnings(report) == ["gpu.unused"]
    assert "," not in site.last_run["env"]["CUDA_VISIBLE_DEVICES"]


def test_without_a_terminal_or_yes_it_shows_the_plan_and_stops(site):
    site.publish("1")
    stopped = site.run("setup", "--feed", "local", "--engine-only")
    assert (stopped.code, stopped.json["selected"]["version"], site.versions) == (2, "1", [None, None])
    assert "--yes" in stopped.json["findings"][0]["fix"]["text"]


def test_a_dry_run_writes_nothing(cli, doctor_home):
    done = cli("setup", "--family", "deepseek", "--dry-run", "--allow-cpu", env={"HF_HUB_OFFLINE": "1"})
    assert (done.code, "Download" in done.out) == (0, True)
    assert not doctor_home.exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--family", "deepsek"], "deepseek"),
        (["--model", "absent.gguf"], "absent.gguf"),
        (["--host", "0.0.0.0"], "--api-key"),
        (["--", "--host", "0.0.0.0"], "before the `--`"),
        (["--", "--api-prefix=/llm"], "a proxy"),
        (["deepseek"], "deepseek"),
        (["--package", "build"], "--package"),
    ],
)
def test_bad_usage_names_the_cause(site, arguments, named):
    site.publish("1")
    refused = site.setup(*arguments)
    assert (refused.code, refused.json["selected"]) == (2, None)
    assert named in str(refused.json["findings"][0])


def test_a_busy_port_is_refused_before_any_download(site, doctor_home):
    site.publish("1")
    with socket.create_server(("127.0.0.1", site.port)):
        refused = site.setup("--model", site.model)
    assert (refused.code, refused.errors) == (1, ["network.port"])
    assert not (doctor_home / "installs").exists()


def test_stopping_during_the_proof_installs_nothing(site, doctor_home):
    site.publish("1", fault="hang")
    with site.started("setup", "--feed", "local", "--engine-only", "--yes") as setup:
        setup.wait_for(lambda _: any("proof.gguf" in str(command) for command in leftovers(doctor_home)))
        stopped = setup.stop(signal.SIGTERM)
    assert (stopped.code, stopped.errors, site.versions) == (1, ["tool.cancelled"], [None, None])
    assert leftovers(doctor_home) == list((doctor_home / "staging").iterdir()) == []


def test_an_architecture_that_the_binaries_never_mention_is_refused_before_the_model_is_fetched(site, tmp_path):
    model = FAMILIES["deepseek"].models[0]
    (tmp_path / "newer.gguf").write_bytes(site.model.read_bytes().replace(b"llama", b"newer"))
    site.publish("1", files={"lib/llama-names": b"llama\0gptneox\0"})
    with Hub(tmp_path) as hub:
        hub.publish(model, tmp_path / "newer.gguf")
        refused = site.setup("--model", model.id, env=hub.env)
        assert (refused.code, refused.errors, hub.served < 100_000) == (1, ["model.unsupported"], True)
    site.install()


def test_no_model_is_recommended_that_the_best_engine_cannot_load(cli, tmp_path):
    roomy = stand_in_driver(tmp_path, [{"card": "sm_90", "total_mib": 140_000, "free_mib": 140_000}])
    disk = tmp_path / "disk"
    env = roomy | {"HF_HUB_CACHE": str(disk)}
    report = cli("setup", "--family", "deepseek", "--dry-run", "--json", env=env, prefix=own_disk(disk, "size=1T")).json
    assert (report["selected"]["engine"], "v4" in report["plan"]["model"]["id"]) == ("llama.cpp", False)


def test_a_program_that_lost_its_mode_in_a_zip_still_runs(site, tmp_path):
    with tarfile.open(stand_in_package(tmp_path, "1", ["sm_89"])) as tar, ZipFile(tmp_path / "e.zip", "w") as packed:
        for member in tar:
            packed.writestr(member.name, tar.extractfile(member).read())
    site.feed.publish(tmp_path / "e.zip")
    assert (site.setup("--engine-only").code, site.run("status", "--verify").code) == (0, 0)


def test_an_engine_that_dies_on_the_cpu_is_not_blamed_for_being_there(site):
    site.plug_in()
    site.publish("1", [], fault="exit")
    failed = site.setup("--engine-only")
    assert failed.errors == ["engine.failed"]
    assert "a reason of its own" in failed.json["findings"][0]["evidence"][-1]


def test_a_fallback_is_announced_and_must_fit_the_disk_before_it_is_fetched(site, tmp_path):
    site.publish("2", fault="wrong")
    large = replace(site.publish("1"), unpacked_size=1 << 55)
    with site.feed.opened() as feed:
        others = tuple(package for package in feed.catalog.packages if package.version != "1")
        feed.publish(replace(feed.catalog, packages=(*others, large)))
    failed = site.setup("--model", site.model)
    assert "up to 1 more tried" in failed.err
    assert (failed.errors, warnings(failed.json)) == (["memory.disk"], ["engine.wrong-result"])
    assert "HF_HOME" in failed.json["findings"][0]["fix"]["text"]


def test_a_fallback_gets_its_own_plan_and_one_that_would_ignore_the_key_is_not_fetched(site, tmp_path):
    site.publish("3", fault="wrong")
    site.feed.publish(stand_in_package(tmp_path, "2", ["sm_89"]), engine="ollama", version="2")
    site.publish("1", [])
    options = ("--feed", "local", "--yes", "--model", site.model, "--allow-cpu", "--api-key", "secret")
    with site.started("setup", *options) as setup:
        report = setup.report()
        assert "Fetching ollama" not in setup.stop(signal.SIGTERM).err
    assert warnings(report) == ["engine.wrong-result", "gpu.unused"]
    assert [each["cause"] for each in report["rejected"] if each["engine"] == "ollama"] == ["input.usage"]
    assert (report["selected"]["version"], report["plan"]["memory"]["kind"]) == ("1", "cpu")


def test_a_file_error_at_the_servers_start_leaves_the_previous_install_active(site, doctor_home):
    site.publish("1")
    (doctor_home / "servers").write_text("in the way")
    failed = site.setup("--model", site.model)
    assert (failed.errors, site.versions) == (["state.unwritable"], [None, None])


def test_an_embedding_model_is_served_and_tried_as_one(site, tmp_path):
    site.publish("1", usage="--embedding, --embeddings")
    weights = [held("blk.0.attn_q.weight", numpy.zeros((8, 8), "f4"))]
    write_gguf(tmp_path / "bert.gguf", "bert", {".block_count": 1, ".attention.causal": False}, weights)
    with site.started("setup", "--feed", "local", "--yes", "--model", tmp_path / "bert.gguf") as setup:
        report = setup.report()
        assert "/v1/embeddings -H" in setup.stop(signal.SIGTERM).err
    assert (report["findings"], report["answer"]) == ([], None)
    assert "a vector of 2 numbers" in report["steps"][-1]["text"]
