"""examples/gpt2.py and examples/generate.py, on a small random model."""

import dataclasses
import importlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import Random

import jax_fused

END = 0
PROMPTS = [[5], list(range(1, 38)), [9, 3, 3, 7, 60, 2, 11, 8]]


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "examples")
        return importlib.import_module(name)


gpt2 = import_example("gpt2")
CONFIG = gpt2.Config(
    layers=2, heads=3, width=48, positions=50, vocabulary=64, end_token=END, epsilon=1e-3
)


def random_weights(dtype="float32"):
    random = Random()
    return {
        name: random.normal(shape, dtype, scale=0.2 if len(shape) == 2 else 0.6)
        for name, shape in CONFIG.weight_shapes().items()
    }


def oracle_logits(weights, tokens):
    """GPT-2 in float64 NumPy: the logits after each of one sequence's tokens."""
    w = {name: array.astype(np.float64) for name, array in weights.items()}

    def norm(x, name):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + CONFIG.epsilon)
        return unit * w[name + ".weight"] + w[name + ".bias"]

    def linear(x, name):
        return x @ w[name + ".weight"] + w[name + ".bias"]

    def head(q, k, v):
        powers = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
        return powers @ v / powers.sum(1, keepdims=True)

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for block in (f"h.{layer}." for layer in range(CONFIG.layers)):
        qkv = np.hsplit(linear(norm(x, block + "ln_1"), block + "attn.c_attn"), 3)
        heads = map(head, *(np.hsplit(part, CONFIG.heads) for part in qkv))
        x = x + linear(np.hstack(list(heads)), block + "attn.c_proj")
        y = linear(norm(x, block + "ln_2"), block + "mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(y, block + "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def follow(script, weights, config=CONFIG, page_size=4):
    """Generates the tokens of `script` `[B, steps]`. Returns what was yielded, and the logits."""
    logits = []

    def choose(step_logits):
        logits.append(np.asarray(step_logits))
        return script[:, len(logits) - 1]

    options = {"max_tokens": script.shape[1], "page_size": page_size}
    steps = list(gpt2.generate(config, jax.device_put(weights), PROMPTS, choose, **options))
    return steps, np.stack(logits, 1)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(
    ("dtype", "page_size", "tolerance"),
    [("float32", 5, 1e-4), ("float16", 16, 0.015), ("bfloat16", 1, 0.12)],
)
def test_logits_through_the_cache_match_the_oracle(dtype, page_size, tolerance):
    """The second prompt fills every position, and the third ends early."""
    weights, script = random_weights(dtype), Random().integers((3, 13), 1, 63)
    script[2, 4] = END
    steps, logits = follow(script, weights, page_size=page_size)
    for row, count in enumerate([13, 13, 5]):
        answer = script[row, :count].tolist()
        assert [tokens[row] for tokens in steps if row in tokens] == answer
        expected = oracle_logits(weights, PROMPTS[row] + answer[:-1])[-count:]
        np.testing.assert_allclose(logits[row, :count], expected, rtol=0, atol=tolerance)


def test_logits_without_a_cache_match_the_oracle():
    weights = random_weights()
    (logits,) = gpt2.logits_without_cache(CONFIG, weights, np.array(PROMPTS[1:2]))
    np.testing.assert_allclose(logits, oracle_logits(weights, PROMPTS[1]), rtol=0, atol=1e-4)


def test_one_decode_step_is_traced_and_it_stops_when_all_have_ended(monkeypatch):
    traced, attend = [], jax_fused.paged_attention

    def counting(query, *arguments, **options):
        traced.append(query.shape[1])
        return attend(query, *arguments, **options)

    monkeypatch.setattr(jax_fused, "paged_attention", counting)
    script = np.ones((3, 12), int)
    script[[0, 1, 2], [0, 9, 4]] = END
    steps, _ = follow(script, random_weights(), dataclasses.replace(CONFIG, layers=1))
    assert traced == [37, 1]
    assert [len(tokens) for tokens in steps] == [3, 2, 2, 2, 2, 1, 1, 1, 1, 1]


@pytest.fixture
def generate():
    for name in ("huggingface_hub", "rich", "safetensors"):
        pytest.importorskip(name)
    pytest.importorskip("tokenizers", minversion="1.0")
    return import_example("generate")


@pytest.fixture
def folder(generate, tmp_path):
    """A checkpoint whose token `n` is the character `chr(64 + n)`."""
    settings = {name: getattr(CONFIG, field) for field, name in generate.CONFIG_FIELDS.items()}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {chr(64 + token): token for token in range(CONFIG.vocabulary)}
    bytes_as_text = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytes_as_text,
        "decoder": bytes_as_text,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    weights = {f"transformer.{name}": array for name, array in random_weights().items()}
    generate.safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def test_the_program_prints_the_oracles_greedy_text(generate, folder, capsys):
    generate.main(["--model", str(folder), "--check", "--max-tokens=6", "[b]Hello", ""])
    output = capsys.readouterr().out
    for number, prompt in enumerate(["[b]Hello", chr(64 + END)], 1):
        tokens = [ord(character) - 64 for character in prompt]
        for _ in range(6):
            tokens.append(int(oracle_logits(random_weights(), tokens)[-1].argmax()))
            if tokens[-1] == END:
                break
        assert f"[{number}] {''.join(chr(64 + token) for token in tokens)}\n" in output
    assert "check passed" in output


def test_the_check_notices_a_wrong_token(generate, folder, monkeypatch):
    monkeypatch.setattr(generate, "sample", lambda logits, *_: logits.argmin(-1))
    with pytest.raises(SystemExit, match="check failed: new token 1 of prompt 1"):
        generate.main(["--model", str(folder), "--check", "--max-tokens=6", "[b]Hello", ""])


def test_sampling_follows_the_tempered_softmax_of_the_best_tokens(generate):
    logits = np.linspace(0, 3, 64, dtype="float32")
    draws = [generate.sample(jnp.tile(logits, (5000, 1)), 7, step, 0.5) for step in range(2)]
    assert not np.array_equal(*draws)
    shares = np.exp(logits / 0.5) * (np.arange(64) >= 64 - generate.TOP_K)
    counts = np.bincount(np.concatenate(draws), minlength=64)
    np.testing.assert_array_equal(counts > 0, shares > 0)
    np.testing.assert_allclose(counts / 10000, shares / shares.sum(), atol=0.012)


def assert_refused(generate, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        generate.main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-tokens=0"], "--max-tokens must be positive"),
        (["--page-size=-1"], "--page-size must be positive"),
        (["--page-size=51"], "--page-size must be at most 50"),
        (["--temperature=nan"], "--temperature must be finite"),
        (["--temperature=1", "--check"], "not allowed with"),
        (["--seed=-1"], "--seed must be from 0"),
        (["caf\udce9"], "prompt 1 isn't valid text"),
        (["--max-tokens=46", "Hi", "Hello"], "prompt 2 has 5 tokens"),
    ],
)
def test_bad_arguments_are_named(generate, folder, capsys, arguments, message):
    assert_refused(generate, capsys, ["--model", str(folder), *arguments], message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "model_type 'gpt2', got 'llama'"),
        ({"n_layer": 3}, "h.2.ln_1.weight of shape (48,), got none"),
        ({"n_positions": 9}, "wpe.weight of shape (9, 48), got (50, 48)"),
    ],
)
def test_a_model_of_another_shape_is_named(generate, folder, capsys, settings, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert_refused(generate, capsys, ["--model", str(folder)], message)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_broken_or_missing_file_is_an_error(generate, folder, capsys, name):
    (folder / name).write_text("{")
    assert_refused(generate, capsys, ["--model", str(folder)], "can't load --model")
    (folder / name).unlink()
    assert_refused(generate, capsys, ["--model", str(folder)], f"has no {name}")
