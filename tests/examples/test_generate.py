"""The command examples/generate.py, on small random checkpoints."""

import json
import re
from collections import namedtuple

import numpy as np
import pytest
from support.examples import import_example
from support.small_models import END, SETTINGS, VOCABULARY, oracle_logits, stored_weights


@pytest.fixture
def generate():
    for name in ("huggingface_hub", "rich", "safetensors"):
        pytest.importorskip(name)
    pytest.importorskip("tokenizers", minversion="1.0")
    return import_example("generate")


@pytest.fixture
def kind():
    return "gpt2"


@pytest.fixture
def folder(generate, kind, tmp_path):
    """A bfloat16 checkpoint whose token `n` is the character `chr(64 + n)`."""
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS[kind]))
    vocabulary = {chr(64 + token): token for token in range(VOCABULARY)}
    bytes_as_text = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytes_as_text,
        "decoder": bytes_as_text,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    prefix = {"gpt2": "transformer.", "llama": "model."}[kind]
    weights = {prefix + name: array for name, array in stored_weights(kind, "bfloat16").items()}
    generate.checkpoint.safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_program_prints_the_oracles_greedy_text(generate, kind, folder, capsys):
    generate.main(["--model", str(folder), "--check", "--max-tokens=6", "[b]Hello", ""])
    output, stored = capsys.readouterr().out, stored_weights(kind, "bfloat16")
    for number, prompt in enumerate(["[b]Hello", chr(64 + END)], 1):
        tokens = [ord(character) - 64 for character in prompt]
        for _ in range(6):
            tokens.append(int(oracle_logits(kind, stored, tokens)[-1].argmax()))
            if tokens[-1] == END:
                break
        assert f"[{number}] {''.join(chr(64 + token) for token in tokens)}\n" in output
    assert re.search(r"\d tokens a second", output)
    assert "check passed" in output


def test_samples_share_their_prompt_and_keep_their_texts(generate, folder, capsys):
    options = "--samples=3 --page-size=2 --max-tokens=5 --compare --dtype=float32"
    generate.main(["--model", str(folder), *options.split(), "abcdefg", "abcdX"])
    output = capsys.readouterr().out
    assert re.findall(r"prompt tokens: 36, shared: (\d+)", output) == ["24", "0"]
    assert "6 of 6 texts are the same" in output
    assert len(re.findall(r"\d tokens a second", output)) == 2


def test_the_check_notices_a_wrong_token(generate, folder, monkeypatch):
    monkeypatch.setattr(generate, "sample", lambda logits, *_, **__: logits.argmin(-1))
    with pytest.raises(SystemExit, match="check failed: new token 1 of prompt 1"):
        generate.main(["--model", str(folder), "--check", "--max-tokens=6", "[b]Hello", ""])


def test_the_limits_and_the_float8_cache_reach_the_server(generate, folder, monkeypatch, capsys):
    traced, attend = set(), import_example("serving.engine").jax_fused.paged_attention

    def noting(query, keys, values, tables, *arguments, **options):
        traced.add((len(query), len(tables), keys.shape[:3], keys.dtype.name))
        return attend(query, keys, values, tables, *arguments, **options)

    monkeypatch.setattr("jax_fused.paged_attention", noting)
    limits = "--batch-size=2 --step-tokens=7 --page-size=3 --pool-pages=5 --arrival-gap=9"
    generate.main(["--model", str(folder), *limits.split(), "--float8", "--max-tokens=9", *"abc"])
    assert traced == {(size, 2, (2, 5, 3), "float8_e4m3fn") for size in (2, 7)}
    assert "float8 pages: 5, evictions: 0" in capsys.readouterr().out


def test_sampling_follows_the_tempered_softmax_of_the_best_tokens(generate):
    logits = np.linspace(0, 3, 64, dtype="float32")
    rows = namedtuple("Rows", "numbers lengths")(*np.indices((100, 100)).reshape(2, -1))
    draws = generate.sample(np.tile(logits, (10000, 1)), rows, 7, 0.5)
    shares = np.exp(logits / 0.5) * (np.arange(64) >= 64 - generate.TOP_K)
    counts = np.bincount(draws, minlength=64)
    np.testing.assert_array_equal(counts > 0, shares > 0)
    np.testing.assert_allclose(counts / 10000, shares / shares.sum(), atol=0.012)


def test_a_draw_depends_on_the_seed_but_not_on_its_row(generate):
    logits = np.zeros((50, 64), "float32")
    rows = namedtuple("Rows", "numbers lengths")(np.arange(50), np.arange(50) % 7)
    draws = generate.sample(logits, rows, 7, 1.0)
    reversed_rows = type(rows)(*(x[::-1] for x in rows))
    np.testing.assert_array_equal(generate.sample(logits, reversed_rows, 7, 1.0), draws[::-1])
    assert not np.array_equal(generate.sample(logits, rows, 8, 1.0), draws)


def assert_refused(generate, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        generate.main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-tokens=0"], "--max-tokens must be positive"),
        (["--batch-size=0"], "--batch-size must be positive"),
        (["--step-tokens=0"], "--step-tokens must be positive"),
        (["--pool-pages=0"], "--pool-pages must be positive"),
        (["--arrival-gap=-1"], "--arrival-gap must not be negative"),
        (["--pool-pages=2", "--max-tokens=31", "Hi", "Hey"], "prompt 2 and its answer may need 3"),
        (["--float8", "--check"], "--check is not allowed with --float8"),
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
    ("kind", "settings", "message"),
    [
        ("gpt2", {"model_type": "t5"}, "model_type 'gpt2' or 'llama', got 't5'"),
        ("gpt2", {"model_type": "llama"}, "config.json has no num_attention_heads"),
        ("gpt2", {"n_layer": 3}, "h.2.ln_1.weight of shape (48,), got none"),
        ("gpt2", {"n_positions": 9}, "wpe.weight of shape (9, 48), got (50, 48)"),
        ("gpt2", {"n_head": 0}, "a positive integer as n_head, got 0"),
        ("llama", {"num_key_value_heads": 4}, "a multiple of num_key_value_heads, 4,"),
        ("llama", {"rope_scaling": {"factor": 8}}, "rope_scaling None, got {'factor': 8}"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'default', got 'yarn'"),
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
