"""One call of a public function, which can be run, differentiated and held to the oracle."""

import contextlib
import functools

import jax
import numpy as np

import jax_fused
from support import block_oracle, oracle
from support.arrays import Random, is_float
from support.estimate import Expected


def _is_array(argument):
    leaves = jax.tree.leaves(argument)
    return bool(leaves) and all(isinstance(leaf, np.ndarray) for leaf in leaves)


def check_tree(actual, expected, label="result"):
    def check(path, expected_leaf, actual_leaf):
        expected_leaf.check(actual_leaf, label + jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, expected, actual)


def differentiable(arrays):
    """The floating arguments. A mask only selects, whatever its type."""
    return {
        name: argument
        for name, argument in arrays.items()
        if name != "mask" and all(map(is_float, jax.tree.leaves(argument)))
    }


def with_gradients(function):
    """Turns `arrays -> outputs` into `(arrays, cotangent) -> (outputs, gradients)`."""

    def run(arrays, cotangent):
        if cotangent is None:
            return function(arrays), {}
        outputs, pullback = jax.vjp(lambda x: function(arrays | x), differentiable(arrays))
        return outputs, pullback(cotangent)[0]

    return run


def with_tangents(function):
    """Turns `arrays -> outputs` into `(arrays, tangents) -> (outputs, their tangents)`."""

    def run(arrays, tangents):
        moving = {name: arrays[name] for name in tangents}
        return jax.jvp(lambda x: function(arrays | x), (moving,), (tangents,))

    return run


class Problem:
    """Arguments given as NumPy arrays are traced and differentiated; the others are static.

    Arrays that `constants` names are static too, so that nobody asks for their gradients.
    With `forward_only`, nothing is differentiated.
    """

    def __init__(self, name, *, cotangent=None, constants=(), forward_only=False, **arguments):
        self.name, self.constants, self.forward_only = name, constants, forward_only
        self.arrays = {
            key: value
            for key, value in arguments.items()
            if _is_array(value) and key not in constants
        }
        self.options = {key: value for key, value in arguments.items() if key not in self.arrays}
        self.given_cotangent = cotangent

    def __repr__(self):
        def describe(array):
            values = f"={array.tolist()}" if array.size <= 6 else ""
            return f"{array.dtype}{list(array.shape)}{values}"

        arguments = {
            key: jax.tree.map(describe, value) if _is_array(value) else value
            for key, value in (self.arrays | self.options).items()
        }
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"

    def replace(self, **arguments):
        kept = {"constants": self.constants, "forward_only": self.forward_only}
        return Problem(self.name, **(kept | self.arrays | self.options | arguments))

    def call(self, arrays, library=jax_fused):
        return getattr(library, self.name)(**arrays, **self.options)

    @functools.cached_property
    def _solution(self):
        return self._solve()

    def _solve(self, **more):
        arguments = self.arrays | self.options | more
        if arguments.get("dropout_rate"):
            batch = _as_padded_batch(arguments) if "cu_seqlens" in arguments else arguments
            arguments["dropout_factors"] = dropout_factors(**batch)
        return (vars(oracle) | vars(block_oracle))[self.name](**arguments)

    @property
    def expected(self):
        return self._solution[0]

    @functools.cached_property
    def cotangent(self):
        """None where the output has no derivative."""
        if self.forward_only:
            return None
        if self.given_cotangent is not None or not all(
            map(is_float, jax.tree.leaves(self.expected))
        ):
            return self.given_cotangent
        random = Random(1)
        return jax.tree.map(lambda x: random.normal(x.value.shape, x.dtype), self.expected)

    def expected_gradients(self, cotangent):
        if cotangent is None:
            return {}
        gradients = self._solution[1](cotangent)
        return {name: gradients[name] for name in differentiable(self.arrays)}

    def tangents(self, names=None):
        """For these arguments of attention, or for all that are differentiable."""
        random = Random(7)
        return {
            name: random.like(self.arrays[name]) for name in names or differentiable(self.arrays)
        }

    def expected_tangents(self, tangents):
        return self._solve(tangents=tangents)[0]

    def check_tangents(self, tangents, function=None, *, transform=jax.jit):
        """As `check`, for the outputs and their tangents."""
        with self._strictly():
            run = transform(with_tangents(function or self.call))
            outputs, moved = run(self.arrays, tangents)
        check_tree(outputs, self.expected, "output")
        check_tree(moved, self.expected_tangents(tangents), "tangent")

    def check_results(self, outputs, gradients):
        check_tree(outputs, self.expected, "output")
        check_tree(gradients, self.expected_gradients(self.cotangent), "gradient")

    def check(self, function=None, *, library=jax_fused, transform=jax.jit):
        """Holds the outputs and every gradient of `function`, by default `call`, to the oracle."""
        function = function or functools.partial(self.call, library=library)
        with self._strictly():
            self.check_results(*transform(with_gradients(function))(self.arrays, self.cotangent))

    @contextlib.contextmanager
    def _strictly(self):
        """Code that passes under strict promotion passes under JAX's default rules too."""
        leaves = jax.tree.leaves((self.arrays, self.expected))
        with (
            jax.enable_x64(jax.enable_x64.value or any(x.dtype.itemsize == 8 for x in leaves)),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            yield


class Mapped(Problem):
    """`inner` under `vmap`, over fresh data. Arguments that `in_axes` leaves out are shared."""

    def __init__(self, inner, in_axes, size=3, arrays=None):
        def stacked(name):
            def stack(x):
                return np.stack([random.like(x) for _ in range(size)], in_axes[name])

            return jax.tree.map(stack, inner.arrays[name])

        random = Random(size)
        arrays = arrays or inner.arrays | {name: stacked(name) for name in in_axes}
        super().__init__(
            f"vmap({inner.name}, {in_axes})", forward_only=inner.forward_only, **arrays
        )
        self.inner, self.size = inner, size
        self.in_axes = {name: in_axes.get(name) for name in arrays}

    def replace(self, **arrays):
        return Mapped(self.inner, self.in_axes, self.size, self.arrays | arrays)

    def call(self, arrays, library=jax_fused):
        return jax.vmap(lambda x: self.inner.call(x, library), in_axes=(self.in_axes,))(arrays)

    @functools.cached_property
    def _solution(self):
        def take(tree, index, axis):
            if axis is None:
                return tree
            return jax.tree.map(lambda x: np.asarray(x.take(index, axis)), tree)

        def join(trees, axis):
            return jax.tree.map(lambda *parts: Expected.joined(parts, axis), *trees)

        def pullback(cotangent):
            each = [x.expected_gradients(take(cotangent, i, 0)) for i, x in enumerate(examples)]
            return {name: join([x[name] for x in each], self.in_axes[name]) for name in each[0]}

        examples = [
            self.inner.replace(**{n: take(x, i, self.in_axes[n]) for n, x in self.arrays.items()})
            for i in range(self.size)
        ]
        return join([example.expected for example in examples], 0), pullback


def _as_padded_batch(arguments):
    """A packed call's arguments, with a batch of zeros that has room for each sequence."""
    padded = {}
    for name, rows in zip(("query", "key"), oracle.packed_rows(**arguments), strict=True):
        packed, longest = arguments[name], max(1, *(x.stop - x.start for x in rows))
        padded[name] = np.zeros((len(rows), longest, packed.shape[1], 1), packed.dtype)
    return arguments | padded


def dropout_factors(query, key, dropout_rate, dropout_rng, broadcast_dropout=False, **_):
    """Reads off the `[*B, N, T, S]` factors that dropout applies, since no rule fixes them.

    With equal logits and one-hot values, the output is the weights. Only the key, the rate and the
    shapes are passed on, so a problem that matches has a pattern that depends on nothing else.
    """
    *batch, queries, heads, _ = query.shape
    keys, real = key.shape[-3], oracle.accumulator_for(query.dtype)
    attend = functools.partial(
        jax_fused.dot_product_attention,
        dropout_rate=dropout_rate,
        broadcast_dropout=broadcast_dropout,
        implementation="xla",
        precision="highest",
    )
    with jax.enable_x64(real == np.float64):
        weights = jax.jit(attend)(
            np.zeros((*batch, queries, heads, 1), real),
            np.zeros((*batch, keys, 1, 1), real),
            np.broadcast_to(np.eye(keys, dtype=real)[:, None], (*batch, keys, 1, keys)),
            dropout_rng=dropout_rng,
        )
    return keys * np.asarray(weights, np.float64).swapaxes(-2, -3)
