"""Model families as feeds list them: the format, how lists are merged, and the ones that we ship."""

import random
import re
from copy import deepcopy

import pytest
from msgspec.structs import replace

from engine.models.catalog import estimate
from engine.models.catalog.entries import parameters_of
from engine.models.catalog.families import families_in, known_families, merged, shipped
from engine.models.fetch import fetch
from engine.models.memory.plan import plan
from engine.models.resolve import resolve
from feed.base.failures import BadInput
from feed.catalog.families import MAX_FAMILIES, MAX_QUANTS, as_document, read_family, shipped_families
from feed.trust import bundled
from tests.support.feeds import Feed
from tests.support.hub import Hub
from tests.support.models import FAMILIES, MODELS, ZEBRA, entry, family, recommend
from tests.support.offers import machine

ENTRIES = {listed.id: listed for each in shipped_families() for listed in each.model}
PIN = {"name": "m.gguf", "size": 30_000_000, "sha256": "0" * 64}


def pinned(**file):
    return entry(revision="a" * 40, quants=[{"name": "Q4_0", "files": [PIN | file]}])


def with_feed(*documents):
    return merged([shipped(), families_in("team", documents)])


def test_the_bundled_feed_holds_the_shipped_lists():
    assert list(bundled.read_bundled().models) == list(map(as_document, shipped_families())), (
        "build-bundled-feed --resign"
    )
    assert shipped().findings == ()


def test_each_shipped_size_agrees_with_its_shape_and_names_its_source():
    """Sizes and shapes come from different sources. Q8_0 is 8.5 bits a weight, so each checks the other."""
    for listed in ENTRIES.values():
        assert listed.files_from and listed.shape_from
        weights = sum(estimate.parameter_counts(parameters_of(listed), listed.tied).values())
        for quant in listed.quants:
            named = int(re.search("[0-9]+", quant.name)[0])
            bits = (quant.gigabytes - quant.table_gigabytes) * 8e9 / weights
            assert (8.4 < bits < 8.9) if quant.name == "Q8_0" else (named - 0.2 < bits < named + 2.5), listed.id


@pytest.mark.parametrize(
    ("id", "billions"),
    [("gpt-oss-20b", 20.91), ("gpt-oss-120b", 116.83), ("glm-4.7-flash", 29.94), ("qwen3-coder-30b-a3b", 30.53)],
)
def test_a_shape_has_as_many_weights_as_llama_bench_prints(id, billions):
    """The counts are those in llama.cpp's benches/dgx-spark."""
    listed = ENTRIES[id]
    counted = sum(estimate.parameter_counts(parameters_of(listed), listed.tied).values())
    assert counted == pytest.approx(billions * 1e9, rel=0.002)


def test_v41_is_planned_without_its_tables_and_with_four_layers_caches():
    model = MODELS["deepseek-v4.1-flash:ud-iq2_xxs"]
    # Three layers keep a row for every second token and one for each: 512 values and 128 of index, in F16.
    assert sum(block.kv_per_token for block in model.shape.blocks) == 3 * 640 + 1280
    planned = plan(model, machine("RTX 4090 24G", ram=192 << 30))
    assert (planned.kind, planned.findings, round(planned.weights / 1e9)) == ("experts-on-cpu", (), 165)


def test_an_integrated_gpu_is_told_to_map_a_model_with_tables():
    spark = machine("GB10", ram=128 << 30)
    modes = [
        plan(MODELS[id], spark).settings.load_mode for id in ("qwen3.8-flash-next:ud-iq4_xs", "gpt-oss-120b:mxfp4")
    ]
    assert modes == ["mmap", None]


@pytest.mark.parametrize(
    ("name", "card", "gib", "expected"),
    [
        ("qwen", "RTX 4090 24G", 32, "qwen3.8-27b:ud-q4_k_m"),
        ("qwen", "RTX 3060 12G", 32, "qwen3.6-35b-a3b:ud-q4_k_m"),
        ("qwen", "RTX 4090 24G", 128, "qwen3.8-flash-next:ud-iq4_xs"),
        ("gemma", "RTX 3060 12G", 8, "gemma-4-12b:q4_k_m"),
        ("gpt-oss", "RTX 5070 Ti 16G", 32, "gpt-oss-20b:mxfp4"),
        ("gpt-oss", "RTX 5070 Ti 16G", 96, "gpt-oss-120b:mxfp4"),
        ("glm", "RTX 4090 24G", 32, "glm-4.7-flash:q4_k_m"),
        ("llama", "RTX 4090 24G", 64, "llama-3.1-8b:q4_k_m"),
    ],
)
def test_common_machines_get_current_models(name, card, gib, expected):
    assert recommend(name, machine(card, ram=gib << 30)).id == expected


def test_whoever_has_the_file_that_an_id_once_meant_keeps_it(tmp_path, monkeypatch):
    listed = MODELS["deepseek-v4-flash:q2"]
    (former,) = listed.formerly
    with Hub(tmp_path) as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        assert resolve(listed.id, None).quant == former.replace(".gguf", "-0731.gguf")
        hub.publish(replace(listed, quant=former))
        path = fetch(resolve(f"{listed.repo}:{former}", None))
    assert fetch(resolve(listed.id, None)) == path


@pytest.mark.parametrize(
    ("document", "told"),
    [
        (7, "Expected `object`"),
        (family(schema=2), "format 2"),
        (family("Zebra; rm -rf"), "$.name"),
        (family(title="a\x1b[2Jb"), "control character"),
        (family(title="a\u202eb"), "control character"),
        (family(model=[]), "$.model"),
        (family("zebra", entry(), entry()), "used twice"),
        (family("zebra", entry("--help")), "$.model[0].id"),
        (family("zebra", entry(repo="../x")), "$.model[0].repo"),
        (family("zebra", entry(repo="https://elsewhere.example/x")), "$.model[0].repo"),
        (family("zebra", entry(parameters={})), "needs an `architecture`"),
        (family("zebra", entry(parameters=entry()["parameters"] | {"block_count": 10**6})), "block_count"),
        (family("zebra", entry(quants=[{"name": "Q4_0"}])), "size of zebra-1:Q4_0"),
        (family("zebra", entry(quants=[{"name": "Q4_0", "gigabytes": float("nan")}])), "gigabytes"),
        (family("zebra", entry(convert=True)), "needs a `revision`"),
        (family("zebra", pinned() | {"revision": "../../x"}), "revision"),
        (family("zebra", pinned(blob="../x")), "blob"),
        *((family("zebra", pinned(name=name)), "files[0].name") for name in ("../m", "/m", "a/../m", "a\\m", "C:m")),
    ],
)
def test_a_bad_list_is_left_out_with_its_cause(document, told):
    found = families_in("team", [document, family("good", pinned(name="Q4/m (1).gguf"))])
    (finding,) = found.findings
    assert told in finding.summary and "of feed team" in finding.summary
    assert [each.name for each in found.listed] == ["good"]


def test_a_key_of_a_later_release_is_ignored():
    assert families_in("team", [family("zebra", entry(licence="MIT"), logo="x")]).findings == ()


def test_any_list_that_is_taken_can_be_planned():
    seeded, taken = random.Random(15), 0
    documents = [as_document(each) | {"model": [as_document(e)]} for each in shipped_families() for e in each.model]
    for _ in range(120):
        document = deepcopy(seeded.choice(documents))
        parameters = document["model"][0]["parameters"]
        for key in seeded.sample(sorted(parameters), 2):
            parameters[key] = seeded.choice([0, 1, 3, 2**32 - 1, [0], [1, 0], True])
        for model in families_in("team", [document]).models[:1]:
            taken += 1
            assert plan(model, machine("RTX 4090 24G", ram=64 << 30)).summary
    assert taken > 20


def test_a_feed_is_read_only_up_to_its_limits():
    many = families_in("team", [family(f"f{n}", entry(f"m{n}")) for n in range(MAX_FAMILIES + 1)])
    quants = [{"name": f"Q{n}", "gigabytes": 1} for n in range(20)]
    large = families_in("team", [family("f", *(entry(f"m{n}", quants=quants) for n in range(MAX_QUANTS // 20 + 1)))])
    assert (len(many.listed), len(large.listed)) == (MAX_FAMILIES, 0)
    assert "more than" in many.findings[0].summary and many.findings == large.findings


def test_a_later_list_leads_its_family_and_no_id_is_lost():
    moved = entry("qwen3-8b", repo="acme/elsewhere")
    qwen = with_feed(family("qwen", moved, entry("qwen9"))).named("qwen")
    assert [model.id for model in qwen.models[-3:]] == ["qwen3-8b:q4_k_m", "qwen3-8b:q8_0", "qwen9:q4_k_m"]
    assert (qwen.models[-3].repo, qwen.feeds) == ("acme/elsewhere", ("team", "bundled"))
    assert {model.id for model in qwen.models} == {"qwen9:q4_k_m", *(model.id for model in FAMILIES["qwen"].models)}


def test_an_earlier_list_such_as_an_old_mirrors_undoes_nothing():
    old = family("qwen", entry("qwen3-8b", repo="acme/elsewhere"), entry("qwen1"), updated="2025-01-01")
    first, *rest = with_feed(old).named("qwen").models
    assert (first.id, tuple(rest)) == ("qwen1:q4_k_m", FAMILIES["qwen"].models)


def test_another_family_cannot_take_an_id():
    known = with_feed(family("zebra", entry("qwen3-8b"), entry()))
    assert [model.id for model in known.named("zebra").models] == ["zebra-1:q4_k_m"]
    assert "qwen3-8b" in known.findings[0].summary


def test_a_family_comes_and_goes_with_its_feed(tmp_path, cli):
    feed = Feed(tmp_path)
    feed.list_models(family())
    feed.add("team")
    assert resolve("zebra-1", None).repo == "acme/zebra-1-GGUF"
    with pytest.raises(BadInput) as mistaken:
        known_families().named("zebra-1")
    assert "--model zebra-1" in mistaken.value.finding.fix.text
    assert cli("feed", "remove", "team").code == 0
    assert known_families().find("zebra") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_publishers_file_may_be_saved_on_windows(tmp_path, encoding):
    (tmp_path / "clean.toml").write_text(ZEBRA)
    (tmp_path / "saved.toml").write_text(ZEBRA, encoding, newline="\r\n")
    assert read_family(tmp_path / "saved.toml") == read_family(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (ZEBRA.replace('"Q4_K_M"', '"Q4_K_M", gigabyte = 1'), "unknown key `gigabyte`"),
        (ZEBRA.replace("repo =", "repo"), "line 9"),
        ("x = " + "[" * 5000, "not a valid list"),
    ],
    ids=["misspelt", "not TOML", "nested"],
)
def test_a_publishers_mistake_is_named(tmp_path, text, told):
    (tmp_path / "zebra.toml").write_text(text)
    with pytest.raises(BadInput, match=told):
        read_family(tmp_path / "zebra.toml")
