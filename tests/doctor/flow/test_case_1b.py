"""An 84 GB MoE model on an RTX 5070 Ti with 112 GB of RAM, through the real command line on simulated machines."""

import os

import gguf
import numpy
import pytest

from tests.support.lab import stage

LAYERS = 43
PARAMETERS = {
    "block_count": LAYERS,
    "context_length": 163_840,
    "embedding_length": 4096,
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.key_length_mla": 192,
    "expert_count": 256,
    "expert_used_count": 6,
}
MEGABYTES = {"token_embd": 1000, "output": 560} | {
    f"blk.{layer}.{name}": count for layer in range(LAYERS) for name, count in (("attn_q", 160), ("ffn_up_exps", 1760))
}


@pytest.fixture
def dry_run(cli, tmp_path):
    """The model is a header, and a hole where its weights would be."""

    def run(**machine):
        staged = stage({"gpus": ["RTX 5070 Ti"], **machine}, tmp_path)
        path = tmp_path / "moe.gguf"
        writer = gguf.GGUFWriter(path, "deepseek2")
        for key, value in PARAMETERS.items():
            writer.add_uint32(f"deepseek2.{key}", value)
        for name, count in MEGABYTES.items():
            writer.add_tensor_info(f"{name}.weight", (count, 500_000), numpy.dtype("f2"), count * 10**6)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        os.truncate(path, path.stat().st_size + writer.data_alignment + sum(MEGABYTES.values()) * 10**6)
        done = cli("setup", "--model", path, "--dry-run", "--json", prefix=staged.prefix, env=staged.env)
        path.unlink()
        return done

    return run


def test_it_fits_with_the_experts_on_the_cpu(dry_run):
    plan = dry_run(ram_gib=112).json["plan"]
    # 8.4 GB is no expert, which leaves a 16 GB card room for the experts of three layers.
    assert (plan["memory"]["kind"], plan["flags"][-2:]) == ("experts-on-cpu", ["--n-cpu-moe", "40"])


def test_under_wsl2_with_half_the_ram_it_does_not_and_the_fix_raises_the_limit(dry_run):
    refused = dry_run(host="wsl2", ram_gib=56, driver={"version": "595.79", "build": "595.54"})
    assert (refused.code, refused.errors) == (1, ["memory.host"])
    assert ".wslconfig" in refused.json["findings"][0]["fix"]["text"]
