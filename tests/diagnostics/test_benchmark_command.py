"""`python -m jax_fused --benchmark`, with small cases and a CPU that passes for a GPU."""

import re
import subprocess
import time

import jax
import jax.numpy as jnp
import pytest

import jax_fused
from jax_fused.__main__ import main
from jax_fused._core import target
from jax_fused._diagnostics import benchmark, installation, race, timing

FORWARD = race.Case("few", (2, 1, 4, 8), keys=24, key_heads=2, dtype="float32", trains=False)
TRAINING = race.Case("masked", (2, 24, 2, 8), {"is_causal": True}, documents=3)


@pytest.fixture
def run(monkeypatch, capsys):
    def command(case, **contenders):
        monkeypatch.setattr(benchmark, "CASES", (case,))
        monkeypatch.setattr(race, "CONTENDERS", race.CONTENDERS | contenders)
        with jax.default_device(jax.devices("cpu")[0]):
            status = main(["--benchmark"])
        output = capsys.readouterr().out
        return status, output, cells(output)

    monkeypatch.setattr(target, "is_cuda", lambda device: True)
    monkeypatch.setattr(target, "of_default_devices", lambda: target.of_platforms(["cpu"]))
    monkeypatch.setattr(installation, "explain_absence", lambda device: [])
    monkeypatch.setattr(benchmark, "_describe_gpu", lambda device: {"driver": "1.2"})
    monkeypatch.setattr(timing, "_SECONDS_IN_A_SAMPLE", 0.001)
    monkeypatch.setitem(race.CONTENDERS, "cuDNN", refusing)
    return command


def cells(output):
    rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def refusing(*_, **__):
    raise NotImplementedError("not this type")


def test_without_a_gpu_it_says_so_and_fails(capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        assert main(["--benchmark"]) == 1
    output = capsys.readouterr().out
    assert "needs an NVIDIA GPU" in output and "jax[cuda13]" in output and "|" not in output


def test_prints_a_row_for_each_pass(run):
    status, output, rows = run(TRAINING)
    assert status == 0
    assert [row[:4] for row in rows] == [
        ["masked", "[2, 24, 2, 8]", name, "composed"] for name in ("forward", "training")
    ]
    for *_, ours, cudnn, xla in rows:
        assert float(ours) > 0 and cudnn == "refused" and re.fullmatch(r"\d+ \([\d.]+x\)", xla)
    assert output.count("- cuDNN, masked: not this type") == 1
    assert jax.__version__ in output and re.search("driver +1.2", output)


def test_a_slow_rival_gets_its_time_and_a_ratio_above_one(run):
    def slow(*arrays, **options):
        output = jax.nn.dot_product_attention(*arrays, **options)
        return jax.pure_callback(lambda x: (time.sleep(0.02), x)[1], output, output)

    _, _, (row,) = run(FORWARD, XLA=slow)
    microseconds, ratio = re.fullmatch(r"(\d+) \((.*)x\)", row[-1]).groups()
    assert int(microseconds) >= 20_000 and float(ratio) > 1


@pytest.mark.parametrize("factor", [1.1, jnp.nan])
def test_a_wrong_head_is_not_timed(run, factor):
    def wrong(*arrays, **options):
        return jax_fused.dot_product_attention(*arrays, **options).at[1, :, 3].multiply(factor)

    status, output, (row,) = run(FORWARD, jax_fused=wrong)
    assert status == 1 and row[4] == "WRONG" and row[6].isdigit()
    assert "- jax_fused, few: a head is off by" in output


def test_a_rivals_wrong_gradient_or_lack_of_memory_is_only_reported(run):
    def wrong(query, key, value, **options):
        return jax.nn.dot_product_attention(query, key, jax.lax.stop_gradient(value), **options)

    def greedy(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nand much more")

    status, output, (forward, training) = run(TRAINING, cuDNN=wrong, XLA=greedy)
    assert status == 0 and "much more" not in output
    assert forward[5].endswith("x)") and training[5:] == ["WRONG", "no memory"]


def test_the_driver_may_be_unknown(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert benchmark._driver().startswith("unknown")
    answer = subprocess.CompletedProcess([], 0, "580.1\n580.1\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)
    assert benchmark._driver() == "580.1"


@pytest.mark.gpu
@pytest.mark.extension
def test_races_all_three_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "CASES", (race.Case("dense", (2, 256, 4, 64), trains=False),))
    assert main(["--benchmark"]) == 0
    output = capsys.readouterr().out
    (row,) = cells(output)
    assert row[5].endswith("x)") and row[6].endswith("x)"), output
    assert jax.devices()[0].device_kind in output and re.search(r"cuDNN +\d+\.", output)
