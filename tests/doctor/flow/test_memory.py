"""The memory plan through the real command line: the user's flags, the engine's own sizing, and stepping down."""

import os
import time

import pytest
from msgspec.structs import replace

from doctor.evidence.system import processor
from doctor.evidence.system.cores import usable_cores
from feed.base.files import to_json
from feed.hardware.target import Target
from tests.engine.models import sparse
from tests.support.hub import Hub
from tests.support.stand_in_engine import USAGE, engine_runs

SIZING = f"{USAGE} --fit-target"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sparse.dense_32b(tmp_path_factory.mktemp("sparse") / "slice.gguf", layers=2, vocabulary=512)


def test_the_plan_counts_the_user_s_flags_and_shows_the_speed(site, model):
    site.publish("1")
    done = site.setup("--model", model, "--dry-run", "--", "-c", "100000", "-ctk", "q4_0", "-ctv", "q4_0")
    memory = done.json["plan"]["memory"]
    assert (memory["context"], memory["kv_cache"]) == (100000, 100096 * 2 * 2048 * 18 // 32)
    assert (memory["settings"]["key_type"], memory["expected_tokens_per_second"] > 0) == ("q4_0", True)
    assert "tokens/s mid-chat, assuming a GPU that reads" in done.err


def test_a_load_that_runs_out_of_memory_steps_down_and_says_so(site, model):
    site.publish("1", fault="out-of-memory")
    with site.started("setup", "--feed", "local", "--yes", "--model", model) as setup:
        report = setup.report()
    failed, served = (run["arguments"] for run in engine_runs(site.scratch)[-2:] if "-c" in run["arguments"])
    assert [words[words.index("-c") + 1] for words in (failed, served)] == ["131072", "32768"]
    assert (report["answer"]["text"], report["plan"]["memory"]["context"]) == ("It is Paris.", 32768)
    assert any("Stepping down" in each["summary"] and each["id"] == "memory.vram" for each in report["findings"])


@pytest.mark.parametrize("fault", [None, "unknown-architecture"])
def test_the_engine_sizes_a_model_before_it_is_downloaded(site, fault):
    site.publish("1", usage=SIZING, fault=fault)
    with Hub(site.scratch) as hub:
        hub.add("some/model", {"model-Q4_K_M.gguf": site.model.read_bytes()})
        done = site.setup("--model", "some/model:Q4_K_M", "--no-serve", env=hub.env)
    outline = site.last_run["arguments"][1]
    assert outline.endswith("model-Q4_K_M.gguf") and not os.path.exists(outline)
    if fault:
        assert (done.errors, hub.served < site.model.stat().st_size / 10) == (["model.unsupported"], True)
    else:
        assert (done.code, done.json["plan"]["memory"]["vram"] >> 30) == (0, 3)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("group", "files", "most"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 9999),
    ],
)
def test_the_cores_are_bounded_by_every_cgroup_above(tmp_path, group, files, most):
    for name, content in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(str(tmp_path)) == min(most, len(os.sched_getaffinity(0)))


def test_the_bandwidth_is_not_measured_in_more_than_a_quarter_of_the_free_ram():
    assert processor.with_processor(Target(platform="linux-x86_64", ram_free=1000 << 20)).ram_bandwidth is None


@pytest.mark.parametrize(
    ("all_cores", "adding", "counted"), [(50, 100, 35), (80, 40, 46)], ids=["a desktop's bus", "a server's slow cores"]
)
def test_the_bandwidth_is_bound_by_the_bus_or_by_the_cores(doctor_home, all_cores, adding, counted):
    doctor_home.mkdir(parents=True, exist_ok=True)
    path, target = doctor_home / "bandwidth.json", Target(platform="linux-x86_64")
    processor.with_processor(target)
    path.write_bytes(to_json(replace(processor.READING.read(path), all_cores=all_cores * 10**9, adding=adding * 10**9)))
    assert processor.with_processor(target).ram_bandwidth == pytest.approx(counted * 10**9)


def test_the_bandwidth_is_measured_once_and_again_when_it_is_old(doctor_home):
    doctor_home.mkdir(parents=True, exist_ok=True)
    path, target = doctor_home / "bandwidth.json", Target(platform="linux-x86_64")
    assert processor.with_processor(target).ram_bandwidth > 10**8
    slow = replace(processor.READING.read(path), all_cores=1000)
    path.write_bytes(to_json(slow))
    assert processor.with_processor(target).ram_bandwidth == 700
    path.write_bytes(to_json(replace(slow, until=time.time() - 1)))
    assert processor.with_processor(target).ram_bandwidth > 10**8
    path.write_bytes(to_json(slow).replace(b'"adding"', b'"one_core"'))
    assert (processor.with_processor(target).ram_bandwidth > 10**8, "adding" in path.read_text()) == (True, True)
    path.write_text("my own notes")
    assert (processor.with_processor(target).ram_bandwidth > 10**8, path.read_text()) == (True, "my own notes")
