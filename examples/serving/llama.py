"""The Llama architecture, as in SmolLM2: rotary positions, and key heads shared by groups."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from serving.model import Arrays, Heads, Model, Shapes, product


def _dense(weights: Arrays, name: str, x: jax.Array) -> jax.Array:
    return product(x, weights[f"{name}.weight"].T)


@dataclasses.dataclass(frozen=True)
class Llama(Model):
    hidden_width: int
    rope_base: float
    ties_embeddings: bool

    @property
    def _output_table(self) -> str:
        return "embed_tokens" if self.ties_embeddings else "lm_head"

    def outer_shapes(self) -> Shapes:
        table = self.vocabulary, self.width
        return {
            "embed_tokens.weight": table,
            f"{self._output_table}.weight": table,
            "norm.weight": (self.width,),
        }

    def layer_shapes(self) -> Shapes:
        width, hidden = self.width, self.hidden_width
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return {
            "input_layernorm.weight": (width,),
            "self_attn.q_proj.weight": (queries, width),
            "self_attn.k_proj.weight": (keys, width),
            "self_attn.v_proj.weight": (keys, width),
            "self_attn.o_proj.weight": (width, queries),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (hidden, width),
            "mlp.up_proj.weight": (hidden, width),
            "mlp.down_proj.weight": (width, hidden),
        }

    def stored_name(self, layer: int, name: str) -> str:
        return f"layers.{layer}.{name}"

    def _norm(self, weights: Arrays, name: str, x: jax.Array) -> jax.Array:
        mean_square = jnp.square(x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * weights[f"{name}.weight"]

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Hugging Face's checkpoints pair each entry with the one half a head further on."""
        rates = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[:, None] * rates.astype(np.float32)
        return jax_fused.norm_rope(x, (jnp.cos(angles), jnp.sin(angles)))

    def embed(self, outer: Arrays, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return outer["embed_tokens.weight"][tokens].astype(jnp.float32)

    def before_attention(self, layer: Arrays, x: jax.Array, positions: jax.Array) -> Heads:
        x = self._norm(layer, "input_layernorm", x)
        query, key, value = (
            _dense(layer, f"self_attn.{name}", x).reshape(len(x), -1, self.head_size)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        return Heads(self._rotate(query, positions), self._rotate(key, positions), value)

    def after_attention(self, layer: Arrays, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += _dense(layer, "self_attn.o_proj", attended)
        normed = self._norm(layer, "post_attention_layernorm", x)
        gate = jax.nn.silu(_dense(layer, "mlp.gate_proj", normed))
        return x + _dense(layer, "mlp.down_proj", gate * _dense(layer, "mlp.up_proj", normed))

    def logits(self, outer: Arrays, x: jax.Array) -> jax.Array:
        return _dense(outer, self._output_table, self._norm(outer, "norm", x))
