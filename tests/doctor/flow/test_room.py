"""The model that is chosen is one that the disk holds, beside its engine."""

import pytest
from msgspec.structs import replace

from doctor.flow.fitting import selection_for
from doctor.flow.planning import make_plan
from doctor.flow.request import Request
from doctor.flow.room import no_room_beside
from engine.install.state import State
from engine.install.store import Store
from engine.models.hub import cache
from feed.base.failures import Failure
from tests.support.models import MODELS
from tests.support.offers import computer, offer
from tests.support.views import Unattended

GB = 10**9
H100 = computer("H100 80GB", gigabytes=64)
LARGE = MODELS["deepseek-r1-70b:q4_k_m"]


@pytest.fixture
def leave_free(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return lambda count: monkeypatch.setattr("feed.base.disk.free_space", lambda _: count)


@pytest.fixture
def plan(doctor_home):
    return lambda host, **asked: make_plan(
        Request(dry_run=True, **asked), host, State(), Store(doctor_home), Unattended()
    )


@pytest.mark.parametrize("gpus", [["H100 80GB"], ["RTX 4090 24G"], []], ids=["H100", "4090", "CPU"])
def test_a_byte_too_little_for_a_plan_gives_a_smaller_model_until_none_is_left(leave_free, plan, gpus):
    host, free, sizes = computer(*gpus, gigabytes=64), 60 * GB, []
    with pytest.raises(Failure, match="of disk"):
        for _ in MODELS:
            leave_free(free)
            planned = plan(host, family="deepseek")
            sizes.append(planned.model.size)
            free = sum(planned.disk.values()) - 1
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[-1] == min(model.size for model in MODELS.values() if model.family == "deepseek")


def held(name, size):
    path = cache.folder(LARGE.repo) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


@pytest.mark.parametrize(
    ("name", "size", "fits"),
    [
        ("blobs/abc.part", 35 * GB, True),
        ("blobs/abc.part", 30 * GB, False),
        ("snapshots/a/m-Q4_K_M-00001-of-00002.gguf", 35 * GB, True),
        ("snapshots/a/m-Q4_K_M.gguf", 30 * GB, True),
        ("snapshots/a/m-Q3_K_M.gguf", 35 * GB, False),
    ],
    ids=["mostly fetched", "partly fetched", "one shard", "whole, and under its estimate", "another quantisation"],
)
def test_only_its_own_files_in_the_cache_spare_a_model_room(leave_free, doctor_home, name, size, fits):
    leave_free(10 * GB)
    held(name, size)
    candidates = selection_for([offer("sm_90")], H100, Request(), None).candidates
    assert (no_room_beside(candidates, Store(doctor_home))(LARGE) is None) == fits


def test_the_copy_that_ollama_makes_of_shards_counts(leave_free, doctor_home):
    leave_free(60 * GB)
    candidates = selection_for([offer("sm_90", engine="ollama")], H100, Request(), None).candidates
    no_room = no_room_beside(candidates, Store(doctor_home))
    assert (no_room(LARGE), no_room(replace(LARGE, shards=2)).id) == (None, "memory.disk")


def test_a_half_done_download_goes_on_where_the_whole_would_not_fit(leave_free, plan):
    leave_free(12 * GB)
    held("blobs/abc.part", 35 * GB)
    planned = plan(H100, model=LARGE.id)
    assert planned.model_download == LARGE.size - 35 * GB


def test_a_projector_takes_room_only_if_it_is_fetched(leave_free, doctor_home):
    model = next(each for each in MODELS.values() if each.projector_size > GB // 2)
    candidates = selection_for([offer("sm_90")], H100, Request(), None).candidates
    leave_free(model.size + GB // 4)
    lacks = [no_room_beside(candidates, Store(doctor_home), flags)(model) for flags in ((), ("--no-mmproj",))]
    assert [bool(each) for each in lacks] == [True, False]
