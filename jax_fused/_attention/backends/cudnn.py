"""cuDNN's kernels, for cards that ours aren't tuned for.

It takes only passes in which every query sees a key and nothing is padding, since cuDNN promises
nothing about either. docs/attention.md has the reason for each refusal.
"""

import jax
import jax.numpy as jnp

from jax_fused._attention import remainder
from jax_fused._attention.backends import plain
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.operands import FOR_BACKWARD
from jax_fused._attention.problem import Problem
from jax_fused._core import cudnn
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

_TILE = 128
_MOST_HEAD_SIZE = 128
_LATENT_SIZES = (192, 128)
_MOST_ENTRIES = 2**31 - 1
_MOST_ON_A_GRID_AXIS = 2**16 - 1
# With more splits of the keys, the portable kernel's many blocks should outrun cuDNN's few.
_MOST_SPLITS = 4

_HEADS = ("query", "key", "value")
_READ = {*_HEADS, "scale", "offset", "output", "lse", "d_output", "d_lse", *FOR_BACKWARD}
_ARGUMENTS = {
    "bias": "bias",
    "mask": "mask",
    "mask_classes": "mask",
    "slopes": "alibi_slopes",
    "sinks": "sinks",
    "query_lengths": "query_seq_lengths",
    "key_lengths": "key_value_seq_lengths",
    "query_segments": "segment_ids",
    "query_starts": "packed sequences",
    "key_indices": "key_indices",
}


class Cudnn(Backend):
    name = "cudnn"
    is_fused = True
    log_of_base = Portable.log_of_base

    def is_offered(self, problem: Problem, target: Target) -> bool:
        return target.prefers_cudnn and not problem.is_paged

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.options.implementation == "cuda":
            return "implementation='cuda' asks for this package's own kernels"
        if target.is_exported:
            return "XLA doesn't promise to load an exported call of cuDNN"
        return (
            target.why_no_cudnn
            or problem.why_symbolic
            or _why_not_these_options(problem)
            or _why_not_this_window(problem)
            or _why_not_these_shapes(problem)
            or _why_no_gradients(problem)
            or _why_slower(problem, target)
        )

    def cost(self, problem: Problem, target: Target) -> float:
        # An H100's pace says nothing about the cards that it serves, so it wins what it accepts.
        return 0

    def solve(self, problem: Problem, target: Target) -> Arrays:
        def flat(name: str, axes: int = 3) -> jax.Array:
            trailing = problem.x[name].shape[-axes:]
            whole = jnp.broadcast_to(problem.x[name], (*problem.batch, *trailing))
            return whole.reshape(-1, *trailing)

        (query, key, value), settings = map(flat, _HEADS), _settings(problem)
        if problem.is_backward:
            lse = flat("lse", 2).swapaxes(1, 2)
            grads = cudnn.backward(
                query, key, value, flat("output"), lse, flat("d_output"), settings
            )
            out = {f"d_{name}": gradient for name, gradient in zip(_HEADS, grads, strict=True)}
        else:
            with_lse = not problem.results.keys().isdisjoint(("lse", "split_lse"))
            output, *rest = cudnn.forward(query, key, value, settings, with_lse=with_lse)
            # cuDNN keeps neither a remainder nor the rows' maxima for our backward kernels.
            out = {"output": output, remainder.NAME: jnp.zeros_like(output)}
            if with_lse:
                lse = rest[0].swapaxes(1, 2)
                out |= {"lse": lse, "split_lse": plain.unsplit(lse, self.log_of_base)}
        return {name: out[name].reshape(like.shape) for name, like in problem.results.items()}


def _settings(problem: Problem) -> cudnn.Settings:
    scale, (left, right) = problem.options.known_scale, problem.options.window
    assert scale is not None
    keys_in_window = None if left is None or left + 1 >= problem.sizes.keys else left + 1
    return cudnn.Settings(scale, right == 0, keys_in_window)


def _why_not_these_options(problem: Problem) -> str | None:
    options, dtype = problem.options, problem.x["query"].dtype
    if dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN takes float16 and bfloat16, not {dtype}"
    static = {
        "logits_soft_cap": options.soft_cap,
        "dropout": options.dropout,
        "score_mod": options.score_rule,
        "mask_mod": options.mask_rule,
        "return_max_logit": options.with_max_logit,
    }
    given = [argument for name, argument in _ARGUMENTS.items() if name in problem.x]
    given += [argument for argument, option in static.items() if option]
    # An operand that is added later must not be dropped in silence.
    if given := given or sorted(set(problem.x) - _READ):
        return f"only this package's kernels keep its definition of {' and '.join(given)}"
    if options.known_scale is None or options.known_scale <= 0:
        return "cuDNN takes a scale that is a positive Python or NumPy number"
    return None


def _why_not_this_window(problem: Problem) -> str | None:
    options, sizes = problem.options, problem.sizes
    if options.window.is_open:
        return None
    if options.window.right != 0:
        return "cuDNN takes only windows that end at the query"
    if not options.has_zero_offset:
        return "cuDNN's causal mask takes no query_offset, which rings and split queries need too"
    if sizes.queries != sizes.keys:
        return (
            "cuDNN is causal only over as many keys as queries, "
            f"not {sizes.keys} keys for {sizes.queries}"
        )
    return None


def _why_not_these_shapes(problem: Problem) -> str | None:
    sizes = problem.sizes
    widths = sizes.head_size, sizes.value_size
    is_plain = sizes.head_size == sizes.value_size <= _MOST_HEAD_SIZE and sizes.head_size % 8 == 0
    if not is_plain and widths != _LATENT_SIZES:
        return (
            f"cuDNN takes equal head sizes up to {_MOST_HEAD_SIZE}, or {_LATENT_SIZES[0]} with "
            f"values of {_LATENT_SIZES[1]}, not {widths[0]} and {widths[1]}"
        )
    if min(sizes.queries, sizes.keys) < _TILE:
        return f"cuDNN is used from {_TILE} queries and keys on"
    if any(problem.x[name].shape[:-3] != problem.batch for name in _HEADS):
        return "cuDNN would need a copy of the query, key or value that vmap doesn't map"
    entries = sizes.batch * max(sizes.queries, sizes.keys) * sizes.heads * sizes.head_size
    if entries > _MOST_ENTRIES or max(sizes.batch, sizes.heads) > _MOST_ON_A_GRID_AXIS:
        return "cuDNN is used below 2^31 entries in an array, and 2^16 examples or heads"
    return None


def _why_no_gradients(problem: Problem) -> str | None:
    if not problem.is_backward:
        return None
    options, sizes = problem.options, problem.sizes
    if options.reproducible:
        return "cuDNN sums gradients in no fixed order, and reproducible=True asks for one"
    if problem.given.d_lse is not None:
        return "cuDNN has no gradient of the log-sum-exp"
    if options.is_partial or options.traced_scale:
        return "cuDNN rounds the queries' gradient, which a ring sums in float32"
    if sizes.queries % _TILE or sizes.keys % _TILE:
        return (
            f"cuDNN's gradients may be NaN for very negative logits unless the lengths are "
            f"multiples of {_TILE}, not {sizes.queries} and {sizes.keys}"
        )
    return None


def _why_slower(problem: Problem, target: Target) -> str | None:
    is_only_choice = target.forces_cudnn or target.why_no_kernels
    if is_only_choice or Portable().splits(problem, target) <= _MOST_SPLITS:
        return None
    return "these queries are too few to fill the GPU, and cuDNN doesn't split their keys"
