"""Stand-ins for ds4 and Strata (fixtures/engine), and a small model for them. `engine_runs` lists their starts."""

import sys

import numpy as np

from engine.models.gguf.writer import Weights, write_gguf
from engine.proving import tiny_network
from tests.support.materials import FIXTURES
from tests.support.ports import spare_port


def script(path, fixture, scratch, **settings):
    settings["journal"] = str(scratch / "engine-runs.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -ES\nSETTINGS = {settings!r}\n{(FIXTURES / 'engine' / fixture).read_text()}")
    path.chmod(0o755)
    return path


def moe_model(path, architecture):
    """Eight layers, each with 2 MiB of experts and as much besides. No real engine can load it."""
    shapes = {"token_embd.weight": (tiny_network.VOCABULARY, 256)}
    for layer in range(8):
        shapes |= {f"blk.{layer}.attn_q.weight": (4096, 256), f"blk.{layer}.ffn_up_exps.weight": (16, 256, 256)}
    tensors = [Weights(name, shape, lambda s=shape: np.zeros(s, np.float32)) for name, shape in shapes.items()]
    metadata = tiny_network.metadata() | {".block_count": 8, ".expert_count": 16, ".expert_used_count": 2}
    write_gguf(path, architecture, metadata, tensors)
    return path


def local_setup(package, *more):
    return "setup", "--package", package, "--allow-unsigned", "--yes", "--json", "--port", spare_port(), *more
