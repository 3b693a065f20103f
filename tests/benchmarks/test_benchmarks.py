"""The benchmarks compare like with like, and report what happened. The clock here is a stand-in."""

import dataclasses
import importlib.util
import json
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.paths import ROOT

import jax_fused

FOLDER = ROOT / "benchmarks"
if not FOLDER.is_dir():
    pytest.skip("benchmarks/ is not beside tests/", allow_module_level=True)
# Putting the checkout on the path instead would let its jax_fused hide an installed one.
spec = importlib.util.spec_from_file_location("benchmarks", FOLDER / "__init__.py")
sys.modules.setdefault("benchmarks", importlib.util.module_from_spec(spec))

from benchmarks import __main__ as command  # noqa: E402
from benchmarks import (  # noqa: E402
    case,
    compare,
    compile_time,
    cudnn_packed,
    flex,
    measure,
    pages,
    random_blocks,
    random_sweep,
    rule_set,
    rules,
    serving,
    timing,
)

MICROSECONDS = {"ours": 10.0, "slow": 30.0, "quick": 20.0, "extra": 5.0, flex.NAME: 40.0}


def data():
    return [case.normal(0, (4, 128))]


def double(x):
    return 2 * x


def broken(x):
    raise NotImplementedError("no such kernel")


def toy(name="toy", ours=double, peers=None, least=1.0, **more):
    return case.Case(name, data, ours, {"quick": double} if peers is None else peers, least, **more)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the command on the given cases, with each contender's time fixed by its name."""

    def race(contenders):
        times = {name: MICROSECONDS[name] for name in contenders}
        return {name: timing.Timing(us, us, [us] * 3, [us]) for name, us in times.items()}

    def run(cases, *flags):
        monkeypatch.setattr(command, "GROUPS", [SimpleNamespace(cases=lambda: cases)])
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            code = command.main(["--json", str(tmp_path / "report.json"), "-k", "toy", *flags])
        report = json.loads((tmp_path / "report.json").read_text())
        return SimpleNamespace(code=code, text=capsys.readouterr().out, **report)

    monkeypatch.setattr(measure, "race", race)
    monkeypatch.setattr(command, "copy_rate", lambda: 100.0)
    monkeypatch.setattr(flex, "is_installed", lambda: False)
    return run


def test_the_target_is_against_the_fastest_peer_and_no_extra_one(run):
    peers = {"slow": double, "quick": double}
    cases = [toy(peers=peers, least=2, extra_peers={"extra": double}, terms=lambda: 10**7)]
    result = run(cases)
    fields = "peer_name", "speedup", "meets_target", "tflops", "peer_tflops"
    assert [[row[x] for x in fields] for row in result.rows] == [
        ["quick", 2, True, 4, 2],
        ["extra", 0.5, None, 4, 8],
    ]
    assert result.rows[0]["slower_peers"]["slow"]["kernel_samples_us"] == [30] * 3
    assert result.versions["jax"] == jax.__version__
    assert result.code == 0
    assert len(run(cases, "--no-extras").rows) == 1


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"least": 2.1}, "MISSED"),
        ({"needed_bytes": 840}, "MISSED"),
        ({"ours": lambda x: 3 * x, "least": None}, "WRONG RESULT"),
        ({"ours": lambda x: x.at[1, 2].set(jnp.nan), "peer_arguments": data}, "WRONG RESULT"),
        ({"extra_peers": {"extra": jnp.negative}}, "WRONG RESULT"),
        ({"ours": broken}, "FAILED"),
        ({"peers": {"slow": double, "quick": broken}}, "FAILED"),
        ({"extra_peers": {"extra": broken}}, "FAILED"),
    ],
)
def test_a_bad_row_fails_the_run_but_does_not_end_it(run, changes, verdict):
    result = run([toy(**changes), toy("next toy")])
    assert result.code == 1
    assert result.text.count(f"| {verdict} |") == 1
    assert ("no such kernel" in result.text) == (verdict == "FAILED")
    assert result.rows[-1]["meets_target"]


def test_kept_bytes_and_notes_are_shown_but_not_judged(run):
    result = run([toy(needed_bytes=900, kept_bytes=600, note="Unequal work.")])
    assert "| 90% (60% by kept bytes) | met |" in result.text
    assert "| quick [1] |" in result.text
    assert "[1] Unequal work." in result.text


def test_a_mean_is_judged_only_when_it_is_complete(run):
    mean = case.Mean("toys", 2.5)
    cases = [toy("toy a", mean=mean), toy("toy b", peers={"slow": double}, mean=mean)]
    whole, part = run(cases), run(cases, "-k", "toy a")
    assert (whole.code, whole.summaries[0]["value"]) == (1, pytest.approx(6**0.5))
    assert (part.code, part.summaries) == (0, [])


def test_without_flex_a_rule_has_our_time_alone(run):
    result = run([toy(peers={}, flex_rule="causal")])
    assert result.code == 0
    assert "| toy | 10.0 (10) |" in result.text
    assert "| no peer |" in result.text


def test_flex_is_recorded_even_if_we_fail_and_checks_a_later_run(run, monkeypatch, tmp_path):
    def later(ours):
        return run([toy(ours=ours, peers={}, flex_rule="causal")], "--flex-times", str(path))

    path = tmp_path / "earlier.json"
    with monkeypatch.context() as patch:
        live = flex.Peer([np.float32(compare.sample(double(*data())))], object())
        patch.setattr(flex.Peers, "find", lambda *_: live)
        records = run([toy(ours=broken, peers={}, flex_rule="causal")]).flex
    path.write_text(json.dumps({"flex": records}))
    result = later(double)
    assert (result.code, result.rows[0]["speedup"], result.flex) == (0, 4, records)
    assert "from an earlier run" in result.text
    assert "WRONG RESULT" in later(jnp.negative).text
    records["causal, forward"]["card"] = "Test GPU"
    path.write_text(json.dumps({"flex": records}))
    assert "another card" in later(double).rows[0]["error"]


@pytest.mark.parametrize("text", ["{", "{}", '{"flex": {}}'])
def test_a_file_without_flex_times_is_refused(tmp_path, capsys, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(SystemExit):
        command.main(["--flex-times", str(tmp_path / "a.json")])
    assert "a.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("program", "seconds", "fragment"),
    [
        ("raise SystemExit('out of memory')", 60, "ended: out of memory"),
        ("input()", 0, "timed out"),
        ("print('\"compiled\"', flush=True)", 60, "ended"),
        ("""print('"compiled"', flush=True); input(); print('{"error": "bad"}')""", 60, "bad"),
    ],
)
def test_a_worker_that_fails_says_why(program, seconds, fragment):
    worker = flex.Worker([sys.executable, "-c", program])
    worker.wait_until_compiled(time.monotonic() + seconds)
    with pytest.raises(RuntimeError, match=fragment):
        worker.ask("kernel_us", "train")
    worker.close()


def test_the_second_process_finds_the_cache_of_the_first(monkeypatch):
    def summaries(program):
        monkeypatch.setattr(
            compile_time.child, "command", lambda _: [sys.executable, "-c", program]
        )
        return compile_time.measure()

    caching = summaries(
        "import os, pathlib; file = pathlib.Path(os.environ['JAX_FUSED_CACHE_DIR'], 'a');"
        "print(0.6 if file.exists() else 9); file.touch()"
    )
    assert [(x.value, x.meets_target) for x in caching] == [(9, True), (0.6, False)]
    (idle,) = summaries("print(0.1)")
    assert not idle.meets_target
    assert "cache empty" in idle.error


def test_every_case_has_its_own_name_and_a_known_rule():
    cases = [x for group in command.GROUPS for x in group.cases()]
    assert len({x.name for x in cases}) == len(cases)
    assert {x.flex_rule for x in cases} == {None, *rule_set.BY_NAME}
    assert all(x.name.endswith(", train") == (x.mode == "train") for x in cases)
    assert sum(x.mean == rules.MEAN for x in cases) == 18


def test_each_interface_of_the_random_sweep_does_the_peers_work():
    def is_tiny(draw):
        rows = draw.batch * draw.heads * max(draw.queries, draw.keys)
        # On a CPU, XLA's attention refuses float16.
        return rows < 400 and draw.size < 64 and draw.dtype != "float16"

    for drawn in (*random_sweep.cases(18, is_tiny), *random_blocks.cases(9, 2**16)):
        if drawn.peer_arguments and drawn.mode == "train":
            continue  # The two sides have cotangents of their own.
        ours = jax.jit(drawn.ours)(*drawn.arguments())
        theirs = jax.jit(drawn.peers["XLA"])(*(drawn.peer_arguments or drawn.arguments)())
        assert compare.agree(*map(drawn.compared, (ours, theirs)), drawn.tolerance), drawn.name


@pytest.mark.parametrize("window", [None, 0, 5, 40])
def test_a_band_counts_its_visible_entries(window):
    ahead = np.arange(20)[:, None] - np.arange(20)
    visible = (ahead >= 0) & (ahead <= (20 if window is None else window))
    assert case.band_terms((2, 20, 3, 8), True, window) == 2 * 3 * 8 * visible.sum()


def shortened(rule):
    batch, _, heads, size = rule.shape
    return dataclasses.replace(rule, shape=(batch, 384, heads, size))


def dense_mask(rule):
    batch, length, heads, _ = rule.shape
    grid = batch, heads, length, length
    mask_mod = rule.mask(rule.array and rule.array())
    return np.broadcast_to(mask_mod(*np.indices(grid, sparse=True)), grid)


each_rule = pytest.mark.parametrize(
    "rule", list(map(shortened, rule_set.BY_NAME.values())), ids=list(rule_set.BY_NAME)
)


@each_rule
def test_a_rule_counts_its_visible_entries(rule):
    assert rules.terms(rule) == dense_mask(rule).sum() * rule.shape[-1]


@each_rule
def test_a_block_mask_made_in_strips_is_the_whole_one(rule, monkeypatch):
    torch = pytest.importorskip("torch")
    from benchmarks import flex_worker

    monkeypatch.setattr(flex_worker, "_ENTRIES_AT_ONCE", 1)
    mask_mod = rule.mask(rule.array and torch.tensor(rule.array()))
    joined = flex_worker.block_mask(rule, mask_mod, "cpu")
    batch, length, heads, _ = rule.shape
    whole = flex_worker.create_block_mask(mask_mod, batch, heads, length, length, "cpu")
    for actual, expected in zip(joined.as_tuple(), whole.as_tuple(), strict=True):
        assert (actual == expected).all() if torch.is_tensor(actual) else actual == expected


def test_cudnn_gets_the_same_sequences():
    lengths = cudnn_packed.LENGTHS
    rows = -(-lengths.sum() // 512)
    sizes, offsets = cudnn_packed.segments(lengths, rows, 512)
    assert offsets.shape == (rows, sizes.shape[1] + 1)
    np.testing.assert_array_equal(sizes[sizes >= 0], lengths)
    starts = (offsets + 512 * np.arange(rows)[:, None])[offsets >= 0]
    np.testing.assert_array_equal(starts, np.cumsum(lengths) - lengths)


def test_shuffled_tables_use_each_page_once():
    tables = pages.shuffled_tables([33, 1, 160], 16)
    assert (tables >= 0).sum(1).tolist() == [3, 1, 10]
    assert sorted(tables[tables >= 0]) == list(range(14)) != tables[tables >= 0].tolist()


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (serving.prefill, (2, 24, 64, 32)),
        (serving.mixed, (20, 3, 48)),
        (serving.skewed, (4, 16, 130)),
        (serving.drafts, (2, 8, 32)),
        (serving.float8, (2, 48)),
        (serving.reproducible, (2, 48)),
        (serving.latent, (2, 128, 16, 1.0)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_small_serving_case_agrees_with_its_peers(monkeypatch, make, sizes):
    monkeypatch.setattr(serving, "paged", jax_fused.paged_attention)
    monkeypatch.setattr(serving, "fused", jax_fused.dot_product_attention)
    monkeypatch.setattr(measure, "race", lambda contenders: {})
    small = make(*sizes)
    (row,) = measure.measure(small, measure.compile_case(small), flex.Peers("", None), 1.0)
    assert (row.error, row.agrees) == ("", True)


def test_the_even_sequences_have_the_skewed_ones_tokens():
    skewed = serving.skewed(4, 16, 130)
    assert skewed.arguments()[-1].tolist() == [16, 16, 16, 130]
    assert skewed.peer_arguments()[-1].tolist() == [44, 44, 45, 45]
