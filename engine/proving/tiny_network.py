"""The tiny models' tokenizer, weights and forward pass, in numpy."""

import functools
import string
from collections.abc import Mapping, Sequence

import numpy as np

from engine.models.gguf.writer import Floats

LAYERS, WIDTH, FEED_FORWARD = 4, 256, 512
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64
CONTEXT, ROPE_BASE, EPSILON = 2048, 10000.0, 1e-5
LOGIT_SPREAD = 8.0
EXPERTS_USED = 2

# Token n is byte n. The rest pad the vocabulary to a multiple of 32, as GPU kernels like it.
_START, _END = 256, 257
_SPECIAL = ["<|im_start|>", "<|im_end|>", *(f"<|unused{n}|>" for n in range(29))]
_MERGED = (0xFE, 0xFF)
"""Engines refuse a BPE vocabulary with no merge. These two bytes never occur in UTF-8."""
VOCABULARY = 256 + len(_SPECIAL) + 1
_SPOKEN = list((string.ascii_letters + string.digits).encode())

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def metadata() -> dict[str, object]:
    # Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    spelled = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    merged = [spelled[byte] for byte in _MERGED]
    return {
        "general.name": "engine-doctor tiny",
        ".block_count": LAYERS,
        ".context_length": CONTEXT,
        ".embedding_length": WIDTH,
        ".feed_forward_length": FEED_FORWARD,
        ".vocab_size": VOCABULARY,
        ".attention.head_count": HEADS,
        ".attention.head_count_kv": KV_HEADS,
        ".attention.layer_norm_rms_epsilon": EPSILON,
        ".rope.dimension_count": HEAD_SIZE,
        ".rope.freq_base": ROPE_BASE,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*spelled, *_SPECIAL, "".join(merged)],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * len(_SPECIAL) + [1],
        "tokenizer.ggml.merges": [" ".join(merged)],
        "tokenizer.ggml.bos_token_id": _START,
        "tokenizer.ggml.eos_token_id": _END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _CHAT_TEMPLATE,
    }


def renderings(prompt: str) -> tuple[list[int], list[int]]:
    """The tokens of `prompt` as a raw completion, and as a chat."""
    raw = list(prompt.encode())
    return raw, [_START, *b"user\n", *raw, _END, *b"\n", _START, *b"assistant\n"]


def tuned_weights(seed: int, prompt: str, answer: str, margin: float) -> dict[str, Floats]:
    """The plain model's weights, which give `answer` to `prompt` in both renderings."""
    weights = _random_weights(np.random.default_rng(seed))
    give_margin(weights, renderings(prompt), answer, margin)
    return weights


def give_margin(weights: dict[str, Floats], prompts: Sequence[list[int]], answer: str, margin: float) -> None:
    """Make the smallest change to the output matrix by which `answer` leads by `margin` after each prompt."""
    wanted = list(answer.encode())
    states = np.concatenate([final_states(weights, prompt + wanted[:-1])[-len(wanted) :] for prompt in prompts])
    winners = (np.arange(len(states)), wanted * len(prompts))
    logits = states @ weights["output.weight"].T
    rivals = logits.copy()
    rivals[winners] = -np.inf
    change = np.zeros_like(logits)
    change[winners] = rivals.max(axis=1) + margin - logits[winners]
    weights["output.weight"] += (np.linalg.pinv(states) @ change).T


def outer_weights(generator: np.random.Generator) -> dict[str, Floats]:
    """All that lies outside the layers."""
    # Every other token has logit 0, which the best of 62 random ones beats by far, whatever the prompt.
    output = np.zeros((VOCABULARY, WIDTH), np.float32)
    output[_SPOKEN] = _random_matrix(generator, len(_SPOKEN), WIDTH, LOGIT_SPREAD)
    return {
        "token_embd.weight": _random_matrix(generator, VOCABULARY, WIDTH, WIDTH**0.5),
        "output_norm.weight": random_norm(generator),
        "output.weight": output,
    }


def random_norm(generator: np.random.Generator) -> Floats:
    return generator.uniform(0.7, 1.3, WIDTH).astype(np.float32)


def _random_matrix(generator: np.random.Generator, rows: int, columns: int, gain: float = 1.0) -> Floats:
    values = generator.standard_normal((rows, columns), np.float32) * (gain / columns**0.5)
    return np.asarray(values.astype(np.float16), np.float32)


def _random_weights(generator: np.random.Generator) -> dict[str, Floats]:
    weights = outer_weights(generator)
    matrix = functools.partial(_random_matrix, generator)
    for layer in range(LAYERS):
        # The gains give every attention and feed-forward block a like share of the final state.
        block = {
            "attn_norm": random_norm(generator),
            "attn_q": matrix(HEADS * HEAD_SIZE, WIDTH, 1.5),
            "attn_k": matrix(KV_HEADS * HEAD_SIZE, WIDTH, 1.5),
            "attn_v": matrix(KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_output": matrix(WIDTH, HEADS * HEAD_SIZE),
            "ffn_norm": random_norm(generator),
            "ffn_gate": matrix(FEED_FORWARD, WIDTH),
            "ffn_up": matrix(FEED_FORWARD, WIDTH),
            "ffn_down": matrix(WIDTH, FEED_FORWARD, 1.5),
        }
        weights |= {f"blk.{layer}.{name}.weight": values for name, values in block.items()}
    return weights


def final_states(weights: Mapping[str, Floats], tokens: Sequence[int]) -> Floats:
    """What the output matrix is multiplied by, at each position."""
    state = weights["token_embd.weight"][list(tokens)]
    for layer in range(LAYERS):
        block = {name.split(".")[2]: values for name, values in weights.items() if name.startswith(f"blk.{layer}.")}
        state = state + _attend(block, _normalise(state, block["attn_norm"]))
        normal = _normalise(state, block["ffn_norm"])
        if "ffn_gate_inp" in block:
            state = state + _consult_experts(block, normal)
        else:
            state = state + _feed_forward(normal, block["ffn_gate"], block["ffn_up"], block["ffn_down"])
    return _normalise(state, weights["output_norm.weight"])


def _feed_forward(state: Floats, gate: Floats, up: Floats, down: Floats) -> Floats:
    opening = state @ gate.T
    result: Floats = (opening / (1 + np.exp(-opening)) * (state @ up.T)) @ down.T
    return result


def _consult_experts(block: Mapping[str, Floats], state: Floats) -> Floats:
    """Each token gets the outputs of its best experts, mixed by the router's shares."""
    shares = np.exp(state @ block["ffn_gate_inp"].T)
    shares[shares < np.sort(shares)[:, [-EXPERTS_USED]]] = 0
    shares /= shares.sum(axis=-1, keepdims=True)
    result = np.zeros_like(state)
    for expert, share in enumerate(shares.T):
        served = share > 0
        matrices = (block[f"ffn_{name}_exps"][expert] for name in ("gate", "up", "down"))
        result[served] += share[served, None] * _feed_forward(state[served], *matrices)
    return result


def _normalise(state: Floats, scale: Floats) -> Floats:
    normal: Floats = state / np.sqrt(np.mean(state * state, axis=-1, keepdims=True) + EPSILON) * scale
    return normal


def _attend(block: Mapping[str, Floats], state: Floats) -> Floats:
    count = len(state)
    angles = np.outer(np.arange(count), ROPE_BASE ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    turn = np.exp(1j * angles).astype(np.complex64)

    def heads(name: str) -> Floats:
        split = (state @ block[name].T).reshape(count, -1, HEAD_SIZE).transpose(1, 0, 2)
        return np.repeat(split, HEADS // len(split), axis=0)

    # RoPE turns neighbouring pairs of values, which is to multiply them as complex numbers.
    query, key = ((heads(name).view(np.complex64) * turn).view(np.float32) for name in ("attn_q", "attn_k"))
    # In place: for the long prompt, each copy of this would be megabytes of fresh pages.
    shares = query @ key.transpose(0, 2, 1)
    shares /= HEAD_SIZE**0.5
    np.copyto(shares, -np.inf, where=~np.tri(count, dtype=bool))
    shares -= shares.max(axis=-1, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(axis=-1, keepdims=True)
    mixed = shares @ heads("attn_v")
    result: Floats = mixed.transpose(1, 0, 2).reshape(count, -1) @ block["attn_output"].T
    return result
