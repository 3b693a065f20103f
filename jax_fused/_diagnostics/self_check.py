"""Checks each kernel against jax_fused.reference."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_fused
from jax_fused import reference
from jax_fused._attention.rules import nvrtc
from jax_fused._core import extension, target
from jax_fused._diagnostics import installation

# A result may be off by this many roundings of its type, relative to its row's largest entry.
_ROUNDINGS = {"float32": 64, "float16": 4, "bfloat16": 4}
# TF32 has the precision of float16, but rounds the inputs too.
_TF32_TOLERANCE = 8 * 2.0**-10


@dataclasses.dataclass(frozen=True)
class Check:
    """A call of a public function, on random operands of the given shapes."""

    function: str
    shapes: tuple[tuple[int, ...], ...]
    options: dict[str, Any]
    dtypes: tuple[str, ...] = tuple(_ROUNDINGS)
    gradients: bool = True
    tangents: bool = False

    def tolerance(self, dtype: str) -> float:
        multiplies = self.function.endswith("_attention") and self.function != "merge_attention"
        if dtype == "float32" and multiplies and "precision" not in self.options:
            return _TF32_TOLERANCE
        return _ROUNDINGS[dtype] * float(jnp.finfo(dtype).eps)


_PAGES = {
    "block_tables": np.arange(40, dtype=np.int32).reshape(20, 2).T,
    "seq_lengths": np.array([259, 140], np.int32),
}
_ANGLES = np.outer(np.arange(37), 0.7 ** np.arange(16)).astype(np.float32)
_ROPE = np.cos(_ANGLES), np.sin(_ANGLES)


def _lists(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(10, size=(2, rows, 2, 5), dtype=np.int32)


# The sizes are odd, so that the kernels' ragged edges run too.
CHECKS = (
    Check(
        "masked_softmax",
        ((2, 3, 37, 197), (2, 1, 37, 197)),
        {"scale": 0.5, "is_causal": True, "query_offset": 160},
    ),
    Check("reduce_split_k", ((5, 67, 129), (67, 129)), {"alpha": 0.5, "activation": "gelu"}),
    Check(
        "reduce_dkv_chunks",
        ((45, 3, 3, 26), (45, 3, 2, 3, 26)),
        {"cu_seqlens": np.array([0, 17, 41], np.int32)},
    ),
    Check("norm_rope", ((2, 37, 3, 40),), {"rope": _ROPE, "weight": np.linspace(0.5, 2, 40)}),
    Check("pad_heads", ((33, 5, 26),), {"size": 32}),
    Check("unpad_heads", ((33, 5, 32),), {"size": 26}),
    Check(
        "dot_product_attention",
        ((2, 37, 4, 26), (2, 53, 2, 26), (2, 53, 2, 26)),
        {"local_window_size": (19, 5), "precision": "highest"},
        dtypes=("float32",),
    ),
    # These reach each tiling of the fused kernels. Float32 takes the portable one on any GPU.
    Check(
        "dot_product_attention",
        ((2, 137, 4, 26), (2, 153, 2, 26), (2, 153, 2, 26)),
        {"local_window_size": (99, 5), "key_value_seq_lengths": np.array([153, 70], np.int32)},
        tangents=True,
    ),
    Check(
        "dot_product_attention",
        ((1, 197, 4, 128), (1, 261, 1, 128), (1, 261, 1, 128)),
        {"is_causal": True, "query_offset": 64, "reproducible": True},
        dtypes=("float32", "bfloat16"),
        tangents=True,
    ),
    Check(
        "dot_product_attention",
        ((1, 133, 2, 192), (1, 131, 2, 192), (1, 131, 2, 128)),
        {},
        dtypes=("float32", "float16"),
        tangents=True,
    ),
    Check(
        "dot_product_attention",
        ((2, 137, 2, 40), (2, 261, 1, 40), (2, 261, 1, 40), (2, 137, 261)),
        {
            "mask": np.tri(137, 261, 127, bool),
            "segment_ids": (np.arange(137) // 130, np.arange(261) // 200),
            "alibi_slopes": np.array([0.01, 0.002], np.float32),
            "sinks": np.array([1, -1], np.float32),
            "logits_soft_cap": 5.0,
            "dropout_rate": 0.1,
            "dropout_rng": np.array([1, 2], np.uint32),
        },
        dtypes=("bfloat16",),
    ),
    # cuDNN takes both passes of this one, on the cards that prefer it.
    Check(
        "dot_product_attention",
        ((2, 256, 4, 64), (2, 256, 2, 64), (2, 256, 2, 64)),
        {"is_causal": True, "local_window_size": (150, 0)},
        dtypes=("bfloat16",),
    ),
    Check(
        "packed_attention",
        ((201, 4, 64), (201, 2, 64), (201, 2, 64)),
        {"cu_seqlens": np.array([0, 37, 37, 190], np.int32), "is_causal": True},
        dtypes=("bfloat16",),
    ),
    Check(
        "qkv_attention",
        ((2, 137, 8, 64),),
        {"num_kv_heads": 2, "grouped": True, "is_causal": True},
        dtypes=("bfloat16",),
    ),
    # Short sequences have kernels of their own. The batch shares this bias.
    Check(
        "dot_product_attention",
        ((37, 49, 4, 24), (37, 27, 2, 24), (37, 27, 2, 24), (4, 49, 27)),
        {"is_causal": True},
        dtypes=("float32", "bfloat16"),
    ),
    # Few queries take the decode kernel, which splits this many keys.
    Check(
        "dot_product_attention",
        ((2, 1, 6, 72), (2, 2053, 2, 72), (2, 2053, 2, 72)),
        {"key_value_seq_lengths": np.array([2053, 700], np.int32)},
        dtypes=("float32", "bfloat16"),
        gradients=False,
    ),
    *(
        Check(
            "paged_attention",
            ((2, queries, 4, 64), (40, 13, 2, 64), (40, 13, 2, 64)),
            _PAGES,
            dtypes=("bfloat16",),
            gradients=False,
        )
        for queries in (1, 131)
    ),
    Check(
        "append_pages", ((40, 13, 2, 64), (2, 131, 2, 64)), _PAGES, ("bfloat16",), gradients=False
    ),
    Check("merge_attention", ((5, 37, 3, 26), (5, 37, 3)), {}, dtypes=("float32", "bfloat16")),
    # Only the serving kernels take the next two: a ragged step, and a latent cache.
    Check(
        "paged_attention",
        ((132, 4, 64), (40, 13, 2, 64), (40, 13, 2, 64)),
        _PAGES | {"cu_seqlens": np.array([0, 1, 132], np.int32)},
        dtypes=("float32", "bfloat16"),
        gradients=False,
    ),
    Check(
        "paged_attention",
        ((2, 3, 5, 576), (40, 13, 1, 576)),
        _PAGES | {"value_pages": None, "value_size": 512},
        dtypes=("bfloat16",),
        gradients=False,
    ),
    # Lists that few rows share take the decode loop, and others the serving one.
    *(
        Check(
            "dot_product_attention",
            ((2, 37, 4, 64), (2, 153, 2, 64), (2, 153, 2, 64)),
            {"key_indices": _lists(-(-37 // queries)), "block_size": (queries, 16)},
            dtypes=dtypes,
        )
        for queries, dtypes in ((1, ("bfloat16",)), (20, ("float32", "bfloat16")))
    ),
    Check(
        "top_keys",
        ((2, 37, 6, 40), (2, 301, 2, 40)),
        {"count": 3},
        dtypes=("bfloat16",),
        gradients=False,
    ),
)
# Only problems that are too large for a quick check reach these.
UNCHECKED = {
    f"jax_fused_{name}"
    for name in ("list_map", "rule_map", "hopper_grid_forward", "hopper_quantized", "reorder_bias")
}


def _with_derivatives(
    function: Callable[..., Any], with_tangents: bool, cotangent: Any, *operands: Any
) -> Any:
    if cotangent is None:
        return function(*operands)
    output, pullback = jax.vjp(function, *operands)
    pushed = jax.jvp(function, operands, tuple(map(jnp.flip, operands))) if with_tangents else ()
    return output, *pullback(cotangent), *pushed


def _error(actual: jax.Array, expected: jax.Array) -> float:
    """The largest difference, relative to the size of its row. NaN if either holds one."""
    if actual.shape != expected.shape:
        return np.inf
    ours, theirs = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    magnitudes = np.abs(theirs)
    # A row of a gradient can cancel to nothing, and is then judged by the typical row.
    row_sizes = magnitudes.max(-1, keepdims=True)
    return float((np.abs(ours - theirs) / np.maximum(row_sizes, row_sizes.mean())).max())


def run_check(check: Check, dtype: DTypeLike, device: jax.Device) -> tuple[float, set[str]]:
    """Returns the worst error of the value and its derivatives, and the kernels that ran."""
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return rng.standard_normal(shape).astype(jnp.dtype(dtype))

    ours = functools.partial(getattr(jax_fused, check.function), **check.options)
    theirs = functools.partial(getattr(reference, check.function), **check.options)
    operands = [draw(shape, dtype) for shape in check.shapes]
    outputs = jax.eval_shape(theirs, *operands) if check.gradients else None
    arguments = [jax.tree.map(lambda like: draw(like.shape, like.dtype), outputs), *operands]

    on_device = jax.device_put(arguments, device)
    lowered = jax.jit(functools.partial(_with_derivatives, ours, check.tangents)).lower(*on_device)
    kernels = set(re.findall(r"custom_call @(jax_fused_\w+|__cudnn\$\w+)", lowered.as_text()))
    actual = lowered.compile()(*on_device)
    in_float32 = jax.device_put(jax.tree.map(lambda x: x.astype(np.float32), arguments), device)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(_with_derivatives, theirs, check.tangents))(
            *in_float32
        )
    return float(np.max(jax.tree.leaves(jax.tree.map(_error, actual, expected)))), kernels


def check_device(device: jax.Device) -> tuple[int, set[str]]:
    """Prints a line for each check. Returns the number that failed and the kernels that ran."""
    print(f"\nValues and gradients on {device} ({device.device_kind}), against the reference:")
    failures, all_kernels = 0, set()
    for check in CHECKS:
        for dtype in check.dtypes:
            label = f"  {check.function:<22} {list(check.shapes[0])!s:<17} {dtype:<9}"
            try:
                error, kernels = run_check(check, dtype, device)
            except jax.errors.JaxRuntimeError as launch_error:
                print(f"{label} FAILED    {launch_error}", flush=True)
                failures += 1
                continue
            matches = error <= check.tolerance(dtype)
            ran = ", ".join(sorted(kernels)) or "plain JAX"
            verdict = "ok" if matches else "MISMATCH"
            print(f"{label} {verdict:<9} error {error:.1e}  {ran}", flush=True)
            failures += not matches
            all_kernels |= kernels
    return failures, all_kernels


def report_on_attention(device: jax.Device, kernels: set[str]) -> bool:
    """Says which fused kernel serves `device`. Returns whether all that should have run did."""
    reason = extension.why_not_hopper([device])
    if reason is None and target.switch() == "portable":
        reason = f"{target.SWITCH}=portable is set"
    if reason:
        print(f"Fused attention takes the portable kernel here: {reason}.")
    else:
        print("Fused attention takes the Hopper kernel here, and the portable one for float32.")
    if (card := target.of_gpus([device])).why_no_cudnn:
        print(f"cuDNN would take the plainest calls, but {card.why_no_cudnn}.")
    elif card.prefers_cudnn:
        print("cuDNN takes the plainest calls in half precision.")
    built = extension.module().handlers.keys() - extension.module().migrations - UNCHECKED
    if nvrtc.why_missing():
        built = {name for name in built if "lists" not in name}
    missing = {name for name in built - kernels if not (reason and re.search("hopper|light", name))}
    if missing:
        print(f"These did NOT run, although this GPU can run them: {', '.join(sorted(missing))}.")
    return not missing


def run(*, require_kernels: bool) -> int:
    """Returns the exit status."""
    installation.print_rows(installation.describe())
    failures, without_kernels = 0, False
    one_of_each_kind = {device.device_kind: device for device in reversed(jax.local_devices())}
    for device in one_of_each_kind.values():
        device_failures, kernels = check_device(device)
        failures += device_failures
        if kernels:
            print(f"\nThe CUDA kernels ran on {device}.")
            without_kernels |= not report_on_attention(device, kernels)
            continue
        without_kernels = True
        print(f"\nThe CUDA kernels did NOT run on {device}.")
        installation.print_absence(device)

    print(f"\n{failures} of the checks FAILED." if failures else "\nAll results match.")
    return int(failures > 0 or (require_kernels and without_kernels))
