"""Small seeded models for examples/serving/, and their logits in float64 NumPy."""

import numpy as np

from support.arrays import Random
from support.examples import import_example

END = 0
VOCABULARY, POSITIONS, LAYERS, EPSILON = 64, 50, 2, 1e-3
_WIDTH, _HIDDEN, _ROPE_BASE = 48, 40, 300.0
_GPT2_HEADS = 3
_LLAMA_HEADS, _LLAMA_KEY_HEADS, _LLAMA_HEAD_SIZE = 6, 2, 64

SETTINGS = {
    "gpt2": {
        "n_layer": LAYERS,
        "n_head": _GPT2_HEADS,
        "n_embd": _WIDTH,
        "n_positions": POSITIONS,
        "vocab_size": VOCABULARY,
        "eos_token_id": END,
        "layer_norm_epsilon": EPSILON,
    },
    "llama": {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": _LLAMA_HEADS,
        "num_key_value_heads": _LLAMA_KEY_HEADS,
        "head_dim": _LLAMA_HEAD_SIZE,
        "hidden_size": _WIDTH,
        "intermediate_size": _HIDDEN,
        "max_position_embeddings": POSITIONS,
        "vocab_size": VOCABULARY,
        "bos_token_id": END,
        "eos_token_id": [END],
        "rms_norm_eps": EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_BASE},
    },
}

config = import_example("serving.config")


def model_of(kind):
    return config.make_model(SETTINGS[kind])


def stored_weights(kind, dtype="float32"):
    """What a checkpoint would hold."""
    model, random = model_of(kind), Random()
    shapes = model.outer_shapes() | {
        model.stored_name(layer, name): shape
        for layer in range(LAYERS)
        for name, shape in model.layer_shapes().items()
    }
    return {
        name: random.normal(shape, dtype, scale=0.2 if len(shape) == 2 else 0.6)
        for name, shape in shapes.items()
    }


def _causal_head(q, k, v):
    powers = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
    return powers @ v / powers.sum(1, keepdims=True)


def _gpt2_logits(w, tokens):
    def norm(x, name):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON)
        return unit * w[name + ".weight"] + w[name + ".bias"]

    def linear(x, name):
        return x @ w[name + ".weight"] + w[name + ".bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for block in (f"h.{layer}." for layer in range(LAYERS)):
        qkv = np.hsplit(linear(norm(x, block + "ln_1"), block + "attn.c_attn"), 3)
        heads = map(_causal_head, *(np.hsplit(part, _GPT2_HEADS) for part in qkv))
        x = x + linear(np.hstack(list(heads)), block + "attn.c_proj")
        y = linear(norm(x, block + "ln_2"), block + "mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(y, block + "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def _llama_logits(w, tokens):
    half, group = _LLAMA_HEAD_SIZE // 2, _LLAMA_HEADS // _LLAMA_KEY_HEADS
    turns = np.exp(1j * np.outer(range(len(tokens)), _ROPE_BASE ** (-np.arange(half) / half)))

    def turned(head):
        numbers = (head[:, :half] + 1j * head[:, half:]) * turns
        return np.hstack([numbers.real, numbers.imag])

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON) * w[name + ".weight"]

    def linear(x, name):
        return x @ w[name + ".weight"].T

    x = w["embed_tokens.weight"][tokens]
    for block in (f"layers.{layer}." for layer in range(LAYERS)):
        y = norm(x, block + "input_layernorm")
        q, k, v = (
            np.hsplit(linear(y, f"{block}self_attn.{name}_proj"), count)
            for name, count in [("q", _LLAMA_HEADS), *((x, _LLAMA_KEY_HEADS) for x in "kv")]
        )
        heads = [
            _causal_head(turned(query), turned(k[n // group]), v[n // group])
            for n, query in enumerate(q)
        ]
        x = x + linear(np.hstack(heads), block + "self_attn.o_proj")
        y = norm(x, block + "post_attention_layernorm")
        gate, up = linear(y, block + "mlp.gate_proj"), linear(y, block + "mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, block + "mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head")


def oracle_logits(kind, stored, tokens):
    """The logits after each of one sequence's tokens."""
    weights = {name: array.astype(np.float64) for name, array in stored.items()}
    return {"gpt2": _gpt2_logits, "llama": _llama_logits}[kind](weights, tokens)
