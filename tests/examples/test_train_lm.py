"""examples/train_lm.py, at a size that trains in seconds."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from support.examples import load_example
from support.lowering import handlers

TINY = ["--steps=30", "--batch-size=4", "--length=16", "--layers=1", "--heads=2", "--width=16"]
ONE_DEVICE = ["--data-shards=1", "--sequence-shards=1"]


@pytest.fixture(scope="module")
def train_lm():
    return load_example("train_lm")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def losses_of(name, output):
    first, last = re.search(
        rf"^{name} +(\S+) +(\S+) +[\d.]+ ms .* MiB$", output, re.MULTILINE
    ).groups()
    return float(first), float(last)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 5e-2)])
def test_loss_falls_and_follows_jax_nn(train_lm, capsys, dtype, tolerance):
    train_lm.main([*TINY, *ONE_DEVICE, "--compare", "--dtype", dtype, "--learning-rate", "0.01"])
    output = capsys.readouterr().out
    first, last = losses_of("jax_fused", output)
    assert last < first - 1
    assert (first, last) == pytest.approx(losses_of("jax.nn", output), abs=tolerance)
    assert re.search(r"takes [\d.]+ times the time, and [\d.]+ times the memory", output)
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_data_and_sequence_shards_train_as_one_device_does(train_lm, capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        train_lm.main([*TINY, "--data-shards=2", "--sequence-shards=2"])
        sharded = capsys.readouterr().out
        train_lm.main([*TINY, *ONE_DEVICE])
    assert "devices: 4 (cpu), as 2 data x 2 sequence shards" in sharded
    alone = losses_of("jax_fused", capsys.readouterr().out)
    assert losses_of("jax_fused", sharded) == pytest.approx(alone, abs=3e-4)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ([], (4, 2)),
        (["--batch-size=6"], (2, 4)),
        (["--batch-size=1"], (1, 8)),
        (["--batch-size=1", "--length=18"], (1, 3)),
        (["--batch-size=5", "--length=17"], (5, 1)),
        (["--batch-size=11", "--length=17"], (1, 1)),
        (["--data-shards=1"], (1, 8)),
    ],
)
def test_uses_as_many_devices_as_the_sizes_allow(train_lm, arguments, shape):
    with jax.default_device(jax.devices("cpu")[0]):
        mesh = train_lm.make_mesh(train_lm.make_parser().parse_args([*TINY, *arguments]))
    assert mesh.devices.shape == shape


def sized(train_lm, *arguments, gibibytes=(60,), text_bytes=10**6):
    """The arguments, on GPUs that let JAX use so much memory each."""
    limits = [size and {"bytes_limit": size << 30} for size in gibibytes]
    gpus = [SimpleNamespace(platform="gpu", memory_stats=lambda x=x: x) for x in limits]
    args = train_lm.make_parser().parse_args(arguments)
    train_lm.fill_defaults(args, gpus or jax.devices("cpu"), text_bytes)
    return args


def test_the_defaults_suit_the_device(train_lm):
    cpu, gpu = sized(train_lm, gibibytes=()), sized(train_lm)
    assert (cpu.batch_size, cpu.length, cpu.width, cpu.dtype) == (32, 32, 64, "float32")
    assert (gpu.batch_size, gpu.length, gpu.width, gpu.dtype) == (8, 2048, 1024, "bfloat16")
    assert sized(train_lm, text_bytes=512).length == 256
    given = sized(train_lm, *TINY, "--dtype=float32", "--learning-rate=0.5", text_bytes=5)
    assert (given.steps, given.batch_size, given.length, given.layers) == (30, 4, 16, 1)
    assert (given.heads, given.width, given.dtype, given.learning_rate) == (2, 16, "float32", 0.5)


@pytest.mark.parametrize(
    ("arguments", "gibibytes", "batch"),
    [
        ([], (18,), 6),
        ([], (6,), 1),
        ([], (None,), 2),
        (["--length=16384"], (60,), 1),
        ([], (60,) * 4, 32),
        ([], (60, 18), 12),
        (["--data-shards=3"], (60,) * 4, 24),
        (["--sequence-shards=2"], (60,) * 4, 16),
    ],
)
def test_the_batch_fits_the_gpus(train_lm, arguments, gibibytes, batch):
    assert sized(train_lm, *arguments, gibibytes=gibibytes).batch_size == batch


@pytest.mark.usefixtures("hopper")
def test_a_gpus_defaults_take_the_hopper_kernels(train_lm):
    args = sized(train_lm)
    with jax.default_device(jax.devices("cpu")[0]):
        mesh = train_lm.make_mesh(sized(train_lm, *ONE_DEVICE))
    model = train_lm.Transformer(1, args.heads, args.width, args.dtype, mesh, use_jax_fused=True)
    tokens = jax.ShapeDtypeStruct((args.batch_size, args.length), "int32")
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    step = jax.grad(lambda params, tokens: model.apply(params, tokens).sum())
    assert handlers(step, params, tokens) == [
        "norm_rope_forward",
        "light_forward",
        "hopper_backward",
        "norm_rope_backward",
    ]


def test_trains_on_any_bytes_and_the_shortest_file(train_lm, capsys):
    Path("notes.txt").write_bytes("naïve\r\n \x00".encode("utf-16-le")[:17])
    train_lm.main([*TINY, *ONE_DEVICE, "notes.txt", "--plot", "curve.svg"])
    output = capsys.readouterr().out
    assert "notes.txt, 17 bytes" in output
    assert "jax.nn" not in output
    assert Path("curve.svg").exists()


def test_says_when_no_kernel_ran(train_lm, capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        train_lm.main([*TINY, "--steps", "1"])
    assert "implementation: plain JAX" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.extension
def test_says_which_kernels_ran(train_lm, capsys):
    train_lm.main([*TINY, "--steps", "1"])
    assert "implementation: CUDA kernels (jax_fused_" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "can't read missing.txt"),
        (["."], "can't read ."),
        (["short.txt"], "short.txt has 16 bytes, and --length 16 needs at least 17"),
        (["--heads", "3"], "--width 16 must be a multiple of --heads 3"),
        (["--steps", "0"], "--steps: must be positive"),
        (["--steps", "many"], "--steps: invalid int value"),
        (["--learning-rate", "nan"], "--learning-rate: must be positive and finite"),
        (["--seed", "-1"], "--seed must be from 0"),
        (["--plot", "loss.txt"], "--plot must name a .png"),
        (["--plot", "nowhere/loss.png"], "there is no folder nowhere"),
        (["--data-shards", "3"], "--batch-size 4 must be a multiple of --data-shards 3"),
        (["--sequence-shards", "3"], "--length 16 must be a multiple of twice --sequence-shards 3"),
        (["--data-shards=4", "--sequence-shards=4"], "must be at most the 8 devices"),
    ],
)
def test_bad_input_is_named_before_training(train_lm, capsys, arguments, message):
    Path("short.txt").write_bytes(b"x" * 16)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(SystemExit) as stop:
        train_lm.main([*TINY, *arguments])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
