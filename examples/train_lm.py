"""Trains a small byte-level Flax transformer whose attention runs through jax_fused.

With several devices, it splits the batch between them, and each sequence along a ring.
"""

import argparse
import dataclasses
import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure
from tqdm import tqdm

import jax_fused

BYTE_VALUES = 256
TOKENS = P("data", "sequence")  # how arrays that start with [B, T] are split

# The defaults for a CPU and for a GPU, which gets four of GPT-2 medium's layers and long sequences.
DEFAULTS: dict[str, tuple[Any, Any]] = {
    "steps": (800, 300),
    "length": (32, 2048),
    "layers": (2, 4),
    "heads": (4, 16),
    "width": (64, 1024),
    "dtype": ("float32", "bfloat16"),
    "learning_rate": (5e-3, 1e-3),
}
BATCH_ON_A_CPU = 32
MOST_BATCH_ON_EACH_GPU = 8


type Pair = tuple[jax.Array, jax.Array]


# Each of the next three takes one projection `[B, T, 3N, H]`, the norms' weights and the angles.


def attend_fused(qkv: jax.Array, weights: Pair, rope: Pair) -> jax.Array:
    return jax_fused.qkv_attention(qkv, rope=rope, norm_weights=weights, is_causal=True)


def attend_on_ring(qkv: jax.Array, weights: Pair, rope: Pair, *, mesh: Mesh) -> jax.Array:
    """The sequences are in zigzag order."""
    query, key, value = jnp.split(qkv, 3, -2)
    query, key = (
        jax_fused.norm_rope(x, rope, own) for x, own in zip((query, key), weights, strict=True)
    )
    ring = functools.partial(
        jax_fused.ring_attention, axis_name="sequence", layout="zigzag", is_causal=True
    )
    attended: jax.Array = jax.shard_map(ring, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS)(
        query, key, value
    )
    return attended


def attend_by_jax_nn(qkv: jax.Array, weights: Pair, rope: Pair, *, mesh: Mesh) -> jax.Array:
    """The same layer without jax_fused. It takes cuDNN where that can run."""
    cos, sin = (table[..., None, :] for table in rope)

    def prepared(x: jax.Array, weight: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * weight
        a, b, rest = jnp.split(wide, [cos.shape[-1], 2 * cos.shape[-1]], -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)

    query, key, value = jnp.split(qkv, 3, -2)
    length, size = qkv.shape[1], qkv.shape[3]
    fits = qkv.dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128 and length % 2 == 0
    has_cudnn = mesh.devices.flat[0].platform == "gpu" and mesh.shape["sequence"] == 1
    return jax.nn.dot_product_attention(
        prepared(query, weights[0]),
        prepared(key, weights[1]),
        value,
        is_causal=True,
        implementation="cudnn" if fits and has_cudnn else "xla",
    )


class Attention(nn.Module):
    """One projection for the queries, keys and values, with a norm and a rotation as in Qwen 3."""

    heads: int
    attend: Callable[[jax.Array, Pair, Pair], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array, rope: Pair) -> jax.Array:
        width, size = x.shape[-1], x.shape[-1] // self.heads
        qkv = nn.DenseGeneral((3 * self.heads, size), use_bias=False, dtype=x.dtype)(x)
        weights = (
            self.param("query_norm", nn.initializers.ones, size),
            self.param("key_norm", nn.initializers.ones, size),
        )
        return nn.DenseGeneral(width, (-2, -1), dtype=x.dtype)(self.attend(qkv, weights, rope))


class Transformer(nn.Module):
    """A pre-norm decoder. Maps bytes `[B, T]` to float32 logits of the next byte `[B, T, 256]`."""

    layers: int
    heads: int
    width: int
    dtype: jnp.dtype
    mesh: Mesh
    use_jax_fused: bool

    @nn.nowrap
    def uses_ring(self) -> bool:
        return self.use_jax_fused and self.mesh.shape["sequence"] > 1

    @nn.nowrap
    def arranged(self, x: jax.Array) -> jax.Array:
        """`[B, T]` in the order that the model takes and gives. Only attention minds the order."""
        if self.uses_ring():
            x = jax_fused.to_zigzag(x, self.mesh.shape["sequence"])
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, TOKENS))

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        # These lines are all that differs between the two models.
        attend: Callable[[jax.Array, Pair, Pair], jax.Array] = attend_fused
        if self.uses_ring():
            attend = functools.partial(attend_on_ring, mesh=self.mesh)
        elif not self.use_jax_fused:
            attend = functools.partial(attend_by_jax_nn, mesh=self.mesh)

        positions = self.arranged(jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape))
        pairs = self.width // self.heads // 2
        angles = positions[..., None] * 1e4 ** (-jnp.arange(pairs) / pairs)
        rope = jnp.cos(angles), jnp.sin(angles)
        x = nn.Embed(BYTE_VALUES, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.layers):
            x += Attention(self.heads, attend)(nn.LayerNorm(dtype=self.dtype)(x), rope)
            hidden = nn.Dense(4 * self.width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
            x += nn.Dense(self.width, dtype=self.dtype)(nn.gelu(hidden))
        x = nn.LayerNorm(dtype=self.dtype)(x)
        return nn.Dense(BYTE_VALUES, dtype=self.dtype)(x).astype(jnp.float32)


def train_step(
    model: Transformer, state: TrainState, windows: jax.Array
) -> tuple[TrainState, jax.Array]:
    """One update on `windows` `[B, T + 1]`. Returns the new state and the loss in nats a byte."""
    tokens, targets = model.arranged(windows[:, :-1]), model.arranged(windows[:, 1:])

    def loss_of(params: Any) -> jax.Array:
        logits = state.apply_fn(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


@dataclasses.dataclass
class Run:
    """One model in training, with its compiled step and its history."""

    name: str
    state: TrainState
    step: jax.stages.Compiled
    kernels: list[str]
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)

    def advance(self, windows: jax.Array) -> None:
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, windows))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def peak_bytes(step: jax.stages.Compiled) -> int:
    """What XLA sets aside on each device. The allocator's own peak would mix the two models."""
    memory: Any = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held + memory.temp_size_in_bytes)


def default_devices() -> list[jax.Device]:
    (device,) = jnp.zeros(()).devices()
    return jax.local_devices(backend=device.platform)


def fill_defaults(args: argparse.Namespace, devices: Sequence[jax.Device], text_bytes: int) -> None:
    """Sizes whatever the command line left open for these devices."""
    on_gpu = devices[0].platform == "gpu"
    defaults = {
        name: for_gpu if on_gpu else for_cpu for name, (for_cpu, for_gpu) in DEFAULTS.items()
    }
    while defaults["length"] >= text_bytes and defaults["length"] > DEFAULTS["length"][0]:
        defaults["length"] //= 2
    for name, default in defaults.items():
        setattr(args, name, getattr(args, name) or default)
    if args.batch_size is None and on_gpu:
        shards = args.data_shards or max(1, len(devices) // (args.sequence_shards or 1))
        args.batch_size = shards * min(batch_that_fits(args, device) for device in devices)
    args.batch_size = args.batch_size or BATCH_ON_A_CPU


def batch_that_fits(args: argparse.Namespace, gpu: jax.Device) -> int:
    """It leaves room for XLA's attention even without --compare, so that the losses agree."""
    # Each model has float32 parameters and Adam's two moments, and one at a time has gradients.
    states = 7 * 4 * (12 * args.layers * args.width + args.length) * args.width
    # The counts of arrays are rounded up from XLA's plans for that step.
    weights = (2 * args.layers + 4) * args.heads * args.length**2
    activations = 32 * args.layers * args.length * args.width
    sequence = (weights + activations) * jnp.dtype(args.dtype).itemsize
    # Only JAX's default allocator reports a limit.
    limit = (gpu.memory_stats() or {}).get("bytes_limit") or 8 * 2**30
    return int(np.clip((0.8 * limit - states) // sequence, 1, MOST_BATCH_ON_EACH_GPU))


def make_mesh(args: argparse.Namespace) -> Mesh:
    """As many devices as the sizes allow. Splitting the batch comes first, as it sends less."""
    devices = default_devices()
    if (args.data_shards or 1) * (args.sequence_shards or 1) > len(devices):
        raise ValueError(
            f"--data-shards times --sequence-shards must be at most the {len(devices)} devices"
        )
    of_batch = [n for n in range(1, len(devices) + 1) if args.batch_size % n == 0]
    of_length = [n for n in range(1, len(devices) + 1) if n == 1 or args.length % (2 * n) == 0]
    if args.data_shards not in (None, *of_batch):
        raise ValueError(
            f"--batch-size {args.batch_size} must be a multiple of --data-shards {args.data_shards}"
        )
    if args.sequence_shards not in (None, *of_length):
        raise ValueError(
            f"--length {args.length} must be a multiple of twice --sequence-shards "
            f"{args.sequence_shards}"
        )
    used, data, sequence = max(
        (data * sequence, data, sequence)
        for data in ([args.data_shards] if args.data_shards else of_batch)
        for sequence in ([args.sequence_shards] if args.sequence_shards else of_length)
        if data * sequence <= len(devices)
    )
    return Mesh(np.array(devices[:used]).reshape(data, sequence), ("data", "sequence"))


def place(windows: np.ndarray, mesh: Mesh) -> jax.Array:
    return jax.device_put(windows.astype(np.int32), NamedSharding(mesh, P("data")))


def compile_step(
    args: argparse.Namespace, mesh: Mesh, *, use_jax_fused: bool
) -> tuple[Callable[[], TrainState], jax.stages.Compiled]:
    """A function that makes the first state, and the training step. Nothing runs yet."""
    dtype, replicated = jnp.dtype(args.dtype), NamedSharding(mesh, P())
    model = Transformer(args.layers, args.heads, args.width, dtype, mesh, use_jax_fused)
    warmup = args.steps // 10
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, args.learning_rate, warmup, args.steps, end_value=args.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    @functools.partial(jax.jit, out_shardings=replicated)
    def first_state() -> TrainState:
        tokens = jnp.zeros((args.batch_size, args.length), jnp.int32)
        params = model.init(jax.random.key(np.uint32(args.seed)), tokens)
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    windows = jax.ShapeDtypeStruct(
        (args.batch_size, args.length + 1), jnp.int32, sharding=NamedSharding(mesh, P("data"))
    )
    step = jax.jit(functools.partial(train_step, model), donate_argnums=0, out_shardings=replicated)
    return first_state, step.lower(first_state.eval_shape(), windows).compile()


def start_run(args: argparse.Namespace, mesh: Mesh, *, use_jax_fused: bool) -> Run:
    first_state, step = compile_step(args, mesh, use_jax_fused=use_jax_fused)
    # Read from the step itself, so that the report can't differ from what runs.
    targets = r'custom_call_target="(jax_fused_\w+|__cudnn\$fmha\w+)'
    kernels = sorted(set(re.findall(targets, step.as_text() or "")))
    return Run("jax_fused" if use_jax_fused else "jax.nn", first_state(), step, kernels)


def draw_batches(text: bytes, args: argparse.Namespace, mesh: Mesh) -> Iterator[jax.Array]:
    """Yields `[B, T + 1]` bytes from random places in the text, once for each step."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.frombuffer(text, np.uint8), args.length + 1
    )
    rng = np.random.default_rng(args.seed)
    for _ in range(args.steps):
        starts = rng.integers(len(windows), size=args.batch_size)
        yield place(windows[starts], mesh).block_until_ready()


def plot_losses(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    # Dashes, because the second curve should lie right on top of the first.
    for run, style in zip(runs, ("-", "--"), strict=False):
        axes.plot(range(1, len(run.losses) + 1), run.losses, style, linewidth=1, label=run.name)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.legend(title="attention")
    figure.savefig(path)


def positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not 0 < (value := convert(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive and finite, not {text}")
        return value

    parse.__name__ = convert.__name__  # argparse names the type in its own errors.
    return parse


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument

    def add_sized(name: str, meaning: str, **how: Any) -> None:
        for_cpu, for_gpu = DEFAULTS[name.replace("-", "_")]
        add(f"--{name}", help=f"{meaning} ({for_cpu} on a CPU, {for_gpu} on a GPU)", **how)

    add("text", nargs="?", type=Path, help="a file, read as bytes; without one, Python's manual")
    add("--compare", action="store_true", help="also train with jax.nn's attention, on cuDNN")
    add("--plot", type=Path, default=Path("loss.png"), help="for the loss curves (loss.png)")
    add_sized("steps", "updates", type=positive(int))
    add(
        "--batch-size",
        type=positive(int),
        help=f"sequences in an update ({BATCH_ON_A_CPU} on a CPU; for each GPU, as many as fit, up "
        f"to {MOST_BATCH_ON_EACH_GPU})",
    )
    add_sized("length", "bytes in a sequence", type=positive(int))
    add_sized("layers", "transformer blocks", type=positive(int))
    add_sized("heads", "attention heads", type=positive(int))
    add_sized("width", "features, over all heads", type=positive(int))
    add_sized("dtype", "of activations", choices=["float32", "bfloat16"])
    add_sized("learning-rate", "AdamW's peak rate", type=positive(float))
    add("--seed", type=int, default=0, help="of the weights and the batches (0)")
    add("--data-shards", type=positive(int), help="parts of a batch (to fit the devices)")
    add("--sequence-shards", type=positive(int), help="parts of a sequence (to fit the devices)")
    return parser


def read_text(path: Path | None) -> bytes:
    return path.read_bytes() if path else "\n".join(topics.values()).encode()


def check_arguments(args: argparse.Namespace, text: bytes) -> None:
    """Raises now what would otherwise come as a traceback, or only after the training."""
    if len(text) <= args.length:
        raise ValueError(
            f"{args.text or 'the text'} has {len(text)} bytes, and --length {args.length} needs at "
            f"least {args.length + 1}"
        )
    if args.width % args.heads:
        raise ValueError(f"--width {args.width} must be a multiple of --heads {args.heads}")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2**32 - 1, not {args.seed}")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or args.plot.is_dir():
        raise ValueError(f"--plot must name a .png, .svg or .pdf file, not {args.plot}")
    if not args.plot.parent.is_dir():
        raise ValueError(f"--plot {args.plot}: there is no folder {args.plot.parent}")


def describe_implementation(run: Run) -> str:
    if run.kernels:
        return f"CUDA kernels ({', '.join(run.kernels)})"
    return "plain JAX, no CUDA kernel (`python -m jax_fused` says why)"


def print_summary(runs: Sequence[Run]) -> None:
    times = [1e3 * statistics.median(run.seconds) for run in runs]
    peaks = [peak_bytes(run.step) / 2**20 for run in runs]
    print("attention  first loss  last loss    median step    peak memory")
    for run, milliseconds, mebibytes in zip(runs, times, peaks, strict=True):
        losses = f"{run.losses[0]:10.4f} {run.losses[-1]:10.4f}"
        print(f"{run.name:<10} {losses} {milliseconds:11.2f} ms {mebibytes:10,.1f} MiB")
    if runs[1:]:
        print(
            f"The step with jax.nn takes {times[1] / times[0]:.2f} times the time, and "
            f"{peaks[1] / peaks[0]:.2f} times the memory."
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        text = read_text(args.text)
        fill_defaults(args, default_devices(), len(text))
        check_arguments(args, text)
        mesh = make_mesh(args)
    except OSError as error:
        parser.error(f"can't read {error.filename}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))

    print(f"text: {args.text or 'pydoc_data.topics'}, {len(text):,} bytes")
    shards = " x ".join(f"{size} {name}" for name, size in mesh.shape.items())
    print(f"devices: {mesh.size} ({mesh.devices.flat[0].device_kind}), as {shards} shards")
    runs = [start_run(args, mesh, use_jax_fused=True)]
    parameters = sum(leaf.size for leaf in jax.tree.leaves(runs[0].state.params))
    print(f"model: {parameters:,} parameters, {args.dtype}")
    print(f"batch: {args.batch_size} sequences of {args.length} bytes")
    print(f"implementation: {describe_implementation(runs[0])}", flush=True)
    if args.compare:
        runs.append(start_run(args, mesh, use_jax_fused=False))
        print(f"compared with: jax.nn, on {'cuDNN' if runs[1].kernels else 'XLA'}", flush=True)

    # The models start from the same weights and take turns on the same batches, so that neither
    # the data nor a card that heats up favours one of them.
    progress = tqdm(draw_batches(text, args, mesh), total=args.steps, desc="training", unit="step")
    for windows in progress:
        for run in runs:
            run.advance(windows)
        progress.set_postfix({run.name: f"{run.losses[-1]:.3f}" for run in runs}, refresh=False)

    print_summary(runs)
    plot_losses(runs, args.plot)
    print(f"plot: {args.plot}")
    if not all(math.isfinite(run.losses[-1]) for run in runs):
        parser.exit(1, "The loss is not finite. Try a lower --learning-rate.\n")


if __name__ == "__main__":
    main()
