"""Makes a model from the entries of a checkpoint's config.json."""

from typing import Any

import numpy as np

from serving.gpt2 import GPT2
from serving.llama import Llama
from serving.model import Model


class Settings(dict[str, Any]):
    """The entries of config.json, with errors that name them."""

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"config.json has no {name}")

    def size(self, name: str, default: int | None = None) -> int:
        value = default if default and self.get(name) is None else self[name]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"config.json must have a positive integer as {name}, got {value!r}")
        return value

    def quotient(self, name: str, divisor: str) -> int:
        quotient, rest = divmod(self.size(name), self.size(divisor))
        if rest:
            raise ValueError(
                f"config.json must have a multiple of {divisor}, {self[divisor]}, as {name}, "
                f"got {self[name]}"
            )
        return quotient

    def assume(self, **assumed: Any) -> None:
        """Refuses the variants of an architecture that the model's code doesn't have."""
        for name, wanted in assumed.items():
            if self.get(name, wanted) != wanted:
                raise ValueError(f"config.json must have {name} {wanted!r}, got {self[name]!r}")


def _gpt2(settings: Settings) -> GPT2:
    settings.assume(
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        tie_word_embeddings=True,
    )
    return GPT2(
        layers=settings.size("n_layer"),
        heads=settings.size("n_head"),
        key_heads=settings.size("n_head"),
        head_size=settings.quotient("n_embd", "n_head"),
        width=settings.size("n_embd"),
        positions=settings.size("n_positions"),
        vocabulary=settings.size("vocab_size"),
        # GPT-2 saw the end token before each document.
        start_token=settings["eos_token_id"],
        end_tokens=(settings["eos_token_id"],),
        epsilon=float(settings["layer_norm_epsilon"]),
    )


def _llama(settings: Settings) -> Llama:
    # Newer checkpoints keep the rotation's settings in a group of their own.
    settings = Settings(settings | (settings.get("rope_parameters") or {}))
    settings.assume(
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        rope_scaling=None,
        rope_type="default",
        rope_interleaved=False,
    )
    heads, width = settings.size("num_attention_heads"), settings.size("hidden_size")
    settings.setdefault("num_key_value_heads", heads)
    return Llama(
        layers=settings.size("num_hidden_layers"),
        heads=heads,
        key_heads=heads // settings.quotient("num_attention_heads", "num_key_value_heads"),
        head_size=settings.size("head_dim", width // heads),
        width=width,
        positions=settings.size("max_position_embeddings"),
        vocabulary=settings.size("vocab_size"),
        start_token=settings["bos_token_id"],
        end_tokens=tuple(np.ravel(settings["eos_token_id"]).tolist()),
        epsilon=float(settings["rms_norm_eps"]),
        hidden_width=settings.size("intermediate_size"),
        rope_base=float(settings.get("rope_theta", 10000)),
        ties_embeddings=bool(settings.get("tie_word_embeddings")),
    )


def make_model(config: dict[str, Any]) -> Model:
    match config.get("model_type", "gpt2"):
        case "gpt2":
            return _gpt2(Settings(config))
        case "llama":
            return _llama(Settings(config))
        case other:
            raise ValueError(f"config.json must have model_type 'gpt2' or 'llama', got {other!r}")
