"""A repository that is named without a quantisation."""

import numpy
import pytest
from msgspec.structs import replace

from engine.models.choose import best_file
from engine.models.gguf import names
from engine.models.gguf.local import local_model
from engine.models.gguf.writer import held, write_gguf
from engine.models.hub import files, lookup
from engine.models.memory.companions import companions_of
from engine.models.memory.settings import Settings
from engine.models.model import HubFile
from engine.models.resolve import resolve
from engine.proving import tiny_network
from feed.base.failures import Failure
from tests.engine.models import sparse
from tests.engine.models.test_settings import hopper
from tests.support.apps import projector_bytes, put

GIGABYTES = {
    "M-UD-IQ2_M.gguf": 11.5,
    "M-Q3_K_M.gguf": 16,
    "M-Q4_K_M.gguf": 19.8,
    "M-Q6_K.gguf": 26.9,
    "M-Q8_0.gguf": 34.8,
    "BF16/M-BF16-00001-of-00002.gguf": 49,
    "BF16/M-BF16-00002-of-00002.gguf": 16,
    "M-draft-Q8_0.gguf": 0.6,
    "MTP/M-MTP-Q8_0.gguf": 0.5,
    "eagle3-M-Q8_0.gguf": 0.9,
    "mmproj-F32.gguf": 1.8,
    "mmproj-F16.gguf": 0.9,
}
LISTING = {name: HubFile(name, int(count * 1e9)) for name, count in GIGABYTES.items()}


@pytest.mark.parametrize(("vram", "quant"), [(79, "Q8_0"), (31, "Q6_K"), (23, "Q4_K_M"), (15, "UD-IQ2_M")])
def test_the_best_file_that_fits_is_chosen_and_never_a_draft(tmp_path, vram, quant):
    sparse.dense_32b(tmp_path / "m.gguf")
    sample = replace(local_model(tmp_path / "m.gguf"), path=None, repo="a/M-GGUF")
    offered = [lookup._like(sample, name, LISTING) for name in files.models_in("a/M-GGUF", LISTING)]
    assert min(model.size for model in offered) == LISTING["M-UD-IQ2_M.gguf"].size
    chosen = best_file(offered, hopper(vram, ram_gib=16))
    assert (names.quant_of(chosen.file_name), chosen.projector.file.name) == (quant, "mmproj-F16.gguf")
    assert best_file(offered, hopper(2, ram_gib=4)) is None


def test_a_whole_model_that_is_named_for_its_draft_head_is_a_model():
    listing = {name: HubFile(name, 10**10) for name in ("M-MTP-Q4_K_M.gguf", "M-Vision-Q8_0.gguf")}
    assert files.models_in("a/M-MTP-GGUF", listing) == list(listing)


@pytest.fixture
def head(tmp_path):
    """A draft head with its model's architecture and metadata."""
    tensor = held(f"blk.{tiny_network.LAYERS - 1}.nextn.eh_proj.weight", numpy.zeros((32, 32), "float32"))
    write_gguf(tmp_path / "head.gguf", "llama", tiny_network.metadata(), [tensor])
    return tmp_path / "head.gguf"


def smallest(models):
    return min(models, key=lambda model: model.size, default=None)


def test_a_companion_under_an_ordinary_name_is_known_by_its_header(hub, tiny, head, tmp_path):
    companions = {"M-Q4_K_M.gguf": head.read_bytes(), "M-vit-Q8_0.gguf": projector_bytes(tmp_path)}
    hub.add("a/M-GGUF", companions | {"M-Q5_K_M.gguf": tiny.read_bytes()})
    put(hub.cache / "models--a--M-GGUF/snapshots/1/M-Q4_K_M.gguf", head.read_bytes())
    model = resolve("a/M-GGUF", None, best=smallest)
    assert (model.file_name, model.estimated) == ("M-Q5_K_M.gguf", False)
    hub.add("a/Head-GGUF", companions)
    with pytest.raises(Failure, match="not a model"):
        resolve("a/Head-GGUF", None)


def test_a_draft_head_is_no_model_but_takes_room_beside_one(head):
    with pytest.raises(Failure, match="a draft head"):
        local_model(head)
    assert companions_of(Settings(draft_model=str(head))).draft.weights > 0
