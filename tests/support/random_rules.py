"""Seeded random rules, as Python source that a failing test can show."""

import random

import jax
import jax.numpy as jnp
import numpy as np

from support.host_rules import EXAMPLES, HEADS

_INTEGERS = ("int32", "int32", "int32", "uint32", "int16", "int8", "uint8")
_FLOATS = ("float32", "float32", "bfloat16", "float16")

# In a form, X is a value of the form's own type, K a constant, I an int32, C a bool, and A any
# number. These have interval rules, so they class tiles.
_ORDERLY = (
    *("(X + X)", "(X - X)", "(X * K)", "(X * X)", "(-X)", "abs(X)", "jnp.sign(X)", "(X ** 2)"),
    *("jnp.maximum(X, X)", "jnp.minimum(X, X)", "jnp.clip(X, K, X)", "lax.clamp(K, X, X)"),
    *("jnp.where(C, X, X)", "A.astype(T)", "A.astype(T)", "C.astype(T)"),
)
_OF_INTEGERS = (
    *("(X // K)", "(X // X)", "(X % K)", "(X % X)", "lax.div(X, K)", "lax.div(X, X)"),
    *("lax.rem(X, K)", "lax.rem(X, X)", "(X >> K)", "(X >> X)", "(X << K)", "(X << X)"),
    *("lax.shift_right_logical(X, K)", "lax.shift_right_arithmetic(X, K)"),
    *("(X & X)", "(X | K)", "(X ^ X)", "(~X)", "lax.clz(X)", "lax.population_count(X)"),
)
_READS = (
    *("a.integers[I]", "a.integers[I // 64]", "a.grid[I, I]", "a.grid[I // 99, I // 70]"),
    *("a.by_head[h, I]", "a.by_example[b, I // 50]", "a.grid[h, I]", "a.by_head[I, b]"),
)
# Only those that IEEE 754 rounds exactly, since a mask must match in every entry.
_OF_FLOATS = (
    *("(X / 8)", "(K / X)", "jnp.sqrt(X)", "jnp.floor(X)", "jnp.ceil(X)", "jnp.round(X / 4)"),
    *("lax.round(X / 4)", "lax.rem(X, K)", "a.wild[I // 40].astype(T)"),
)
_CONDITIONS = (
    *("(X < X)", "(X <= X)", "(X > K)", "(X >= X)", "(X == X)", "(X != K)", "X.astype(bool)"),
    *("jnp.isfinite(X)", "(C & C)", "(C | C)", "(C ^ C)", "(~C)", "(C == C)"),
    *("jnp.where(C, C, C)", "a.flags[I // 128, I // 128]"),
)
_POSITIONS = ("i", "j", "(i + j)", "(i - j)", "(j - i)", "(2 * i - j)", "(j - 3 * i + h)")

# Each keeps its argument where the function is well conditioned.
_SMOOTH = (
    *("(S + S)", "(S - S)", "(S * S)", "(S * R)", "(S / R)", "(-S)", "(S + R)", "(R - S)"),
    *("(S * a.weights[h])", "(S / (2 + a.weights[b] ** 2))", "(S / (1 + S ** 2))", "abs(S)"),
    *("jnp.where(C, S, S)", "jnp.where(s > 0.25, S, S)", "jnp.maximum(S, R)", "jnp.minimum(s, S)"),
    *("jnp.clip(S, -0.7, 1.1)", "jnp.tanh(S)", "jnp.sin(S)", "jnp.cos(S)", "jnp.arctan(S)"),
    *("jnp.exp(-abs(S))", "jnp.exp2(jnp.sin(S))", "jnp.expm1(jnp.tanh(S))", "jnp.arcsinh(S)"),
    *("jnp.log(1.5 + S ** 2)", "jnp.log1p(abs(S))", "jnp.log2(2 + abs(S))", "lax.erf(S)"),
    *("jnp.sqrt(1 + S ** 2)", "lax.rsqrt(1 + abs(S))", "(1 + abs(S)) ** jnp.cos(S)"),
    *("jax.nn.sigmoid(S)", "jax.nn.relu(S)", "jax.nn.softplus(S)", "jax.nn.gelu(S)"),
    *("jax.nn.log_sigmoid(S)", "jnp.logaddexp(S, S)", "(S + lax.stop_gradient(S))"),
)
_TERMS = (
    *("s", "s", "s", "s", "a.weights[h]", "a.weights[I]", "a.table[h, I]", "a.table[I, I]"),
    *("a.table[b, i]", "a.table[h, j]", "a.table[h, j - i]", "(I % 7 / 4)", "((i - j) / 16)"),
)


def arrays():
    rng = np.random.default_rng(0)

    def integers(*shape):
        return rng.integers(-300, 300, shape, np.int32)

    wild = [-np.inf, -3e9, -2.5, -0.5, 0, 0.5, 1.5, 7, 300, 7e4, 3e9, np.inf, np.nan]
    return {
        "integers": integers(37),
        "grid": integers(5, 7),
        "by_head": integers(HEADS, 11),
        "by_example": integers(EXAMPLES, 9),
        "flags": rng.random((4, 5)) < 0.5,
        "wild": np.array(wild, np.float32),
        "weights": rng.normal(size=HEADS).astype(np.float32),
        "table": rng.normal(size=(HEADS, 19)).astype(np.float32),
    }


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def fill(self, forms, dtype, depth):
        choice, depth = self.rng.choice, depth - 1
        holes = {
            "X": lambda: self.exact(dtype, depth),
            "I": lambda: self.exact("int32", depth),
            "A": lambda: self.exact(choice(_INTEGERS + _FLOATS), depth),
            "C": lambda: self.condition(depth),
            "S": lambda: self.smooth(depth),
            "K": lambda: self.constant(dtype),
            "R": lambda: choice(("0.3", "-1.7", "2", "5.5")),
            "T": lambda: f"jnp.{dtype}",
        }
        return "".join(holes[c]() if c in holes else c for c in choice(forms))

    def constant(self, dtype):
        if dtype in _FLOATS:
            return f"jnp.{dtype}({self.rng.choice((0, 0.5, -0.25, 2, -3, 100, 1e4))})"
        values = (0, 1, -1, 2, 3, -5, 7, 31, 32, 64, -100, 128, 10**7, 2**31 - 1, -(2**31))
        return f"jnp.{dtype}({np.array(self.rng.choice(values)).astype(dtype)})"

    def exact(self, dtype, depth):
        if depth <= 0:
            position = self.rng.choice(_POSITIONS)
            return position if dtype == "int32" else f"{position}.astype(jnp.{dtype})"
        own = _OF_FLOATS if dtype in _FLOATS else _OF_INTEGERS + _READS * (dtype == "int32")
        return self.fill(self.rng.choice((_ORDERLY, own)), dtype, depth)

    def condition(self, depth):
        forms = _CONDITIONS if depth > 0 else _CONDITIONS[:6]
        return self.fill(forms, self.rng.choice(_INTEGERS + _FLOATS), depth)

    def smooth(self, depth):
        return f"({self.fill(_SMOOTH if depth > 0 else _TERMS, 'float32', depth)})"


def integer(seed):
    """Of an int32. Every third one has floats at its top."""
    writer = _Writer(seed)
    depth = writer.rng.choice((2, 2, 3))
    if seed % 3:
        return f"lambda a, b, h, i, j: {writer.exact('int32', depth)}"
    value = writer.exact(writer.rng.choice(_FLOATS), depth)
    return f"lambda a, b, h, i, j: ({value} * 4).astype(jnp.int32)"


def score(seed):
    writer = _Writer(seed)
    return f"lambda a, s, b, h, i, j: {writer.smooth(3)} + {writer.smooth(1)}"


def function(source):
    return eval(source, {"jax": jax, "jnp": jnp, "lax": jax.lax})
