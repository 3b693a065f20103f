"""GPT-2: learned positions, and a key head for every query head."""

import dataclasses

import jax
import jax.numpy as jnp

from serving.model import Arrays, Heads, Model, Shapes, product


def _with_biases(shapes: Shapes) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}


def _dense(weights: Arrays, name: str, x: jax.Array) -> jax.Array:
    return product(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]


@dataclasses.dataclass(frozen=True)
class GPT2(Model):
    def outer_shapes(self) -> Shapes:
        return {
            "wte.weight": (self.vocabulary, self.width),
            "wpe.weight": (self.positions, self.width),
            **_with_biases({"ln_f": (self.width,)}),
        }

    def layer_shapes(self) -> Shapes:
        width = self.width
        return _with_biases(
            {
                "ln_1": (width,),
                "attn.c_attn": (width, 3 * width),
                "attn.c_proj": (width, width),
                "ln_2": (width,),
                "mlp.c_fc": (width, 4 * width),
                "mlp.c_proj": (4 * width, width),
            }
        )

    def stored_name(self, layer: int, name: str) -> str:
        return f"h.{layer}.{name}"

    def _norm(self, weights: Arrays, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x - x.mean(-1, keepdims=True), epsilon=self.epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def embed(self, outer: Arrays, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return outer["wte.weight"][tokens].astype(jnp.float32) + outer["wpe.weight"][positions]

    def before_attention(self, layer: Arrays, x: jax.Array, positions: jax.Array) -> Heads:
        joined = _dense(layer, "attn.c_attn", self._norm(layer, "ln_1", x))
        return Heads(*jnp.unstack(joined.reshape(len(x), 3, self.heads, -1), axis=1))

    def after_attention(self, layer: Arrays, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += _dense(layer, "attn.c_proj", attended)
        hidden = _dense(layer, "mlp.c_fc", self._norm(layer, "ln_2", x))
        return x + _dense(layer, "mlp.c_proj", jax.nn.gelu(hidden))

    def logits(self, outer: Arrays, x: jax.Array) -> jax.Array:
        return product(self._norm(outer, "ln_f", x), outer["wte.weight"].T)
