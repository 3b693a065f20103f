"""Runs the manual's samples, and checks that what it links to and names exists."""

import functools
import inspect
import pkgutil
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from support import oracle
from support.arrays import Random
from support.nnx import WHY_NO_NNX, can_run
from support.pages import PAGES, blocks, run
from support.paths import ROOT

import jax_fused
from jax_fused._core import extension

# The tests also run beside an installed package, with none of its sources.
HAS_SOURCES = (ROOT / "ffi").is_dir()
SHIPPED = ("README.md", "docs/", "examples/", "tests/")
SOURCES = (".ci/", "benchmarks/", "cmake/", "ffi/", "jax_fused/")

# Each of these pages has a test file of its name.
TESTED_APART = ("decoder", "keras", "recipes", "sparse", "tutorial")

each_page = pytest.mark.parametrize("page", PAGES)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in TESTED_APART and blocks(page, "python")]
)
@pytest.mark.filterwarnings("ignore:jax_fused. running plain JAX")
def test_the_samples_run(page):
    jax.block_until_ready([x for x in vars(run(page)).values() if isinstance(x, jax.Array)])
    if not all(map(can_run, blocks(page, "python"))):
        pytest.skip(f"only the samples without NNX ran, as {WHY_NO_NNX}")


def test_the_three_ways_to_decode_agree():
    page = run("inference")
    *heads, lengths = map(np.asarray, (page.query, page.keys, page.values, page.lengths))
    expected, _ = oracle.dot_product_attention(*heads, key_value_seq_lengths=lengths)
    for name in ("decoded", "paged", "merged"):
        expected.check(getattr(page, name), name)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"causal": True}, {"mask": np.tri(3, 9, 6, bool)}),
        (
            {"window_size": (2, -1), "softcap": 1.5},
            {"mask": ~np.tri(3, 9, 3, bool), "logits_soft_cap": 1.5},
        ),
    ],
)
def test_flash_attns_queries_are_the_last_positions(theirs, ours):
    random = Random()
    heads = [random.normal((2, length, 2, 8), "bfloat16") for length in (3, 9, 9)]
    expected, _ = oracle.dot_product_attention(*heads, **ours)
    expected.check(run("migrating").like_flash_attn(*heads, **theirs), "output")


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batch", "packed"])
def test_flash_attns_log_sum_exp_becomes_the_residual(batch):
    """With five queries as the last positions of three keys, two rows are empty."""
    random = Random()
    q, k = (random.normal((*batch, length, 4, 8)) for length in (5, 3))
    powers = np.exp(np.einsum("...tnh,...snh->...nts", q, k) / 8**0.5) * np.tri(5, 3, -2)
    theirs = np.full((*batch, 4, 5), np.inf, np.float32)
    theirs[..., 2:] = np.log(powers[..., 2:, :].sum(-1))
    _, ours = jax_fused.reference.dot_product_attention(
        q, k, k, is_causal=True, query_offset=-2, return_residual=True, precision="highest"
    )
    np.testing.assert_allclose(run("migrating").residual_from_flash_attn(theirs), ours, atol=1e-5)


@pytest.mark.parametrize("visible", [np.tri(6), np.ones((1, 6))], ids=["square", "one-query"])
def test_megatrons_causal_softmax(visible):
    scores = Random().normal((2, 3, *visible.shape))
    powers = np.exp(0.5 * scores) * visible
    weights = run("migrating").like_megatron_causal(scores, 0.5)
    np.testing.assert_allclose(weights, powers / powers.sum(-1, keepdims=True), atol=1e-6)


def test_the_queries_stay_split_along_the_sequence():
    page = run("transformations")
    assert page.split.sharding.is_equivalent_to(page.queries.sharding, 4)


def test_tensorrts_heads_are_interleaved():
    random, lengths = Random(), np.int32([5, 2])
    heads = [random.normal((2, 5, 4, 8), "bfloat16") for _ in range(3)]
    qkv = np.concatenate(heads, -1).swapaxes(0, 1).reshape(5, 2, 96, 1, 1)
    output = run("migrating").like_qkv_to_context(qkv, lengths, 4)
    assert output.shape == (5, 2, 32, 1, 1)
    expected, _ = oracle.dot_product_attention(*heads, key_value_seq_lengths=lengths)
    expected.check(output.reshape(5, 2, 4, 8).swapaxes(0, 1), "output")


def test_the_new_op_has_vmap_and_gradients():
    """It has no handler, so it runs on the CPU."""
    if "CONTRIBUTING" not in PAGES:
        pytest.skip("CONTRIBUTING.md isn't beside the tests")
    reverse = run("CONTRIBUTING").reverse
    x = jax.device_put(np.arange(6, dtype=np.float32).reshape(2, 3), jax.devices("cpu")[0])
    output, pull = jax.vjp(jax.vmap(reverse), x)
    np.testing.assert_array_equal(output, x[:, ::-1])
    np.testing.assert_array_equal(pull(output)[0], x)


@pytest.mark.usefixtures("hopper")
def test_the_kernels_are_those_that_the_sample_says(monkeypatch):
    monkeypatch.delenv("JAX_FUSED_KERNEL", raising=False)
    names = vars(run("attention"))
    jax.clear_caches()  # The page may have been lowered for this machine's GPU.
    claims = re.findall(r"print\((.*)\)  # (\[.*\])", "".join(blocks("attention", "python")))
    assert claims
    for call, printed in claims:
        assert str(eval(call, names)) == printed


@pytest.mark.extension
def test_every_handler_is_listed():
    listed = set(re.findall(r"`(jax_fused_\w+)`", prose(PAGES["attention"])))
    built = {check.is_custom_call() for check in jax_fused.export_checks()}
    assert built <= listed
    assert built == listed or extension.why_not_hopper([])


API = {
    name: (link, summary)
    for name, link, summary in re.findall(
        r"^#+ \[`(.*)`\]\((.*)\)\n\n((?:.+\n)+)", prose(PAGES["api"]), re.M
    )
}


def test_the_api_page_has_every_name():
    assert {name for name in API if "." not in name} == set(jax_fused.__all__)


@pytest.mark.skipif(not HAS_SOURCES, reason="needs the sources")
def test_the_api_page_links_each_function_to_its_source():
    for name, (link, _) in API.items():
        module = inspect.getmodule(inspect.unwrap(pkgutil.resolve_name(f"jax_fused.{name}")))
        assert module.__file__.endswith((link[2:], f"{link[2:]}__init__.py")), name


@pytest.mark.parametrize("name", API)
def test_the_api_page_agrees_with_the_source(name):
    """A summary names the required arguments in order, and quotes only what the source says."""
    subject = pkgutil.resolve_name(f"jax_fused.{name}")
    is_function = callable(subject) and not inspect.isclass(subject)
    parameters = inspect.signature(subject).parameters if is_function else {}
    quoted = re.findall(r"`([^`]+)`", API[name][1])
    documented = re.findall(r"`([^`]+)`", " ".join(subject.__doc__.split()))
    assert set(quoted) <= {*parameters, *documented}

    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    wanted = [x for x, p in parameters.items() if p.default is p.empty and p.kind not in variadic]
    if name == "dot_product_attention":  # The other pages link here for its options.
        wanted = list(parameters)
    assert [x for x in quoted if x in wanted] == wanted


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(path)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(PAGES[page]))


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in links(page):
        target = (PAGES[page].parent / file).resolve() if file else PAGES[page].resolve()
        if not (HAS_SOURCES or target.relative_to(ROOT.resolve()).as_posix().startswith(SHIPPED)):
            continue
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    assert {Path(file).stem for file, _ in links("README")} >= set(PAGES) - {"README"}


@functools.cache
def repository_paths():
    paths = [*ROOT.iterdir()]
    paths += [path for folder in (*SHIPPED, *SOURCES) for path in (ROOT / folder).rglob("*")]
    return [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in paths]


@each_page
def test_named_paths_exist(page):
    """A path may leave out its first folders, as `band.h` does."""
    code = [*re.findall(r"`([^`]+)`", prose(PAGES[page])), *blocks(page, "sh")]
    is_path = re.compile(r"\.?\w[\w./]*(/|\.(py|h|cc|cu|cuh|cmake|toml|md))|\.ci/\w+").fullmatch
    named = set(filter(is_path, " ".join(code).split())) - {"build/", "site/"}
    missing = [
        name
        for name in sorted(named)
        if (HAS_SOURCES or name.startswith(SHIPPED))
        and not any(path.endswith(f"/{name}") for path in repository_paths())
    ]
    assert not missing
