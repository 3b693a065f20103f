"""Runs the code of docs/sparse.md, and holds each recipe to its model's choice, made by sorting."""

import jax
import numpy as np
import pytest
from support import oracle
from support.arrays import Random
from support.pages import run

LENGTH, BLOCK = 24, 4
CAUSAL = np.tri(LENGTH, dtype=bool)
BEHIND = np.arange(LENGTH)[:, None] // BLOCK - np.arange(LENGTH // BLOCK)


@pytest.fixture(scope="module")
def page():
    return run("sparse")


def heads(*counts, size=8):
    random = Random(len(counts))
    return [random.normal((2, LENGTH, count, size)) for count in counts]


def products(q, k):
    return np.einsum("btnh,bsnh->bnts", q, k.repeat(q.shape[2] // k.shape[2], 2), dtype=float)


def best(ranks, count):
    """Whether each is among the `count` greatest of its row, and not -inf."""
    return (np.argsort(np.argsort(-ranks, stable=True)) < count) & (ranks > -np.inf)


def softmax(logits, visible):
    powers = np.exp(logits) * visible
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def attend(q, k, v, mask, **options):
    return oracle.dot_product_attention(q, k, v, mask=mask, **options)[0].value


def means(x):
    return x.reshape(2, -1, BLOCK, *x.shape[2:]).mean(2)


def check(recipe, *arrays, expected, **options):
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(lambda *x: recipe(*x, **options))(*arrays)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=3e-5), actual, expected)


def test_deepseek_v32(page):
    q, entries, index_q, index_k = heads(4, 1, 6, 1)
    weights = Random().uniform((2, LENGTH, 6), 0.1, 1)
    terms = (products(index_q, index_k) / 8**0.5).clip(0)
    scores = np.einsum("btn,bnts->bts", weights / 6**0.5, terms)[:, None]
    mask = best(np.where(CAUSAL, scores, -np.inf), 5)
    wanted = softmax(0.3 * products(q, entries), mask).mean(1, keepdims=True)
    ratio = np.where(mask, wanted, 1) / np.where(mask, softmax(scores, mask), 1)
    expected = attend(q, entries, entries[..., :6], mask, scale=0.3)
    arrays = q, entries, index_q, index_k, weights
    loss = (wanted * np.log(ratio)).sum(-1).mean()
    check(page.deepseek_v32, *arrays, scale=0.3, count=5, latent=6, expected=(expected, loss))


def test_minimax_m3(page):
    q, k, v, index_q, index_k = arrays = heads(4, 2, 2, 2, 1)
    scores = np.where(CAUSAL, products(index_q, index_k), -np.inf)
    ranks = np.where(BEHIND == 0, np.inf, scores.reshape(2, 2, LENGTH, -1, BLOCK).max(-1))
    mask = best(ranks, 3).repeat(BLOCK, -1).repeat(2, 1) & CAUSAL
    check(page.minimax_m3, *arrays, count=3, block=BLOCK, expected=attend(q, k, v, mask))


def test_moba(page):
    q, k, v = heads(2, 2, 2)
    ranks = np.select([BEHIND == 0, BEHIND < 0], [np.inf, -np.inf], products(q, means(k)))
    mask = best(ranks, 3).repeat(BLOCK, -1) & CAUSAL
    check(page.moba, q, k, v, count=3, block=BLOCK, expected=attend(q, k, v, mask))


def test_nsa(page):
    (q, k, v), gates = heads(4, 2, 2), Random().uniform((2, LENGTH, 4, 3), 0, 1)
    is_whole = CAUSAL[:, BLOCK - 1 :: BLOCK]
    shares = softmax(products(q, means(k)) / 8**0.5, is_whole).reshape(2, 2, 2, LENGTH, -1)
    is_forced = np.isin(BEHIND, (0, 1)) | (np.arange(LENGTH // BLOCK) == 0)
    chosen = best(np.where(is_forced, np.inf, shares.sum(2)), 4).repeat(BLOCK, -1).repeat(2, 1)
    branches = (
        attend(q, means(k), means(v), is_whole),
        attend(q, k, v, chosen & CAUSAL),
        attend(q, k, v, CAUSAL & ~np.tri(LENGTH, k=-5, dtype=bool)),
    )
    expected = sum(gates[..., n, None] * branch for n, branch in enumerate(branches))
    check(page.nsa, q, k, v, gates, count=4, block=BLOCK, window=5, expected=expected)


def test_video_window(page):
    """With a stride as large as the window, each box attends to itself."""
    q, k, v = heads(2, 2, 2)
    box = np.ravel_multi_index(np.indices((2, 3, 4)).reshape(3, -1) // [[1], [3], [2]], (2, 1, 2))
    sizes = {"shape": (2, 3, 4), "window": (1, 3, 2), "stride": (1, 3, 2)}
    check(page.video_window, q, k, v, **sizes, expected=attend(q, k, v, box[:, None] == box))
