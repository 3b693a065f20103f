"""Streams text from GPT-2 for a batch of prompts, through a paged cache."""

import argparse
import functools
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import gpt2
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from rich.live import Live
from rich.text import Text
from tokenizers import CompiledTokenizer, Tokenizer

PROMPTS = (
    "The lighthouse keeper",
    "In 1969, after four days in space, the crew of Apollo 11",
    "To bake a good loaf of bread you need only flour, water, salt and time. The first step is",
)
FILES = ("config.json", "tokenizer.json", "model.safetensors")
CONFIG_FIELDS = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "positions": "n_positions",
    "vocabulary": "vocab_size",
    "end_token": "eos_token_id",
    "epsilon": "layer_norm_epsilon",
}
# Settings of config.json that gpt2.py takes for granted.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
TOP_K = 40


def find_files(model: str) -> list[Path]:
    if not Path(model).is_dir():
        return [Path(huggingface_hub.hf_hub_download(model, name)) for name in FILES]
    if missing := [name for name in FILES if not Path(model, name).is_file()]:
        raise ValueError(f"the folder has no {' and no '.join(missing)}")
    return [Path(model, name) for name in FILES]


def read_config(path: Path) -> gpt2.Config:
    settings = json.loads(path.read_bytes())
    for name, wanted in ARCHITECTURE.items():
        if settings.get(name, wanted) != wanted:
            raise ValueError(f"config.json must have {name} {wanted!r}, got {settings[name]!r}")
    if missing := [name for name in CONFIG_FIELDS.values() if name not in settings]:
        raise ValueError(f"config.json has no {missing[0]}")
    return gpt2.Config(**{field: settings[name] for field, name in CONFIG_FIELDS.items()})


def read_weights(path: Path, config: gpt2.Config, dtype: str) -> gpt2.Weights:
    stored = safetensors.numpy.load_file(path)
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    shapes = config.weight_shapes()
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape:
            found = stored[name].shape if name in stored else "none"
            raise ValueError(f"model.safetensors must have {name} of shape {shape}, got {found}")
    return {name: jnp.asarray(stored[name], dtype) for name in shapes}


def load(model: str, dtype: str) -> tuple[gpt2.Config, gpt2.Weights, CompiledTokenizer]:
    config_file, tokenizer_file, weights_file = find_files(model)
    config = read_config(config_file)
    weights = read_weights(weights_file, config, dtype)
    return config, weights, Tokenizer.from_file(tokenizer_file).compile()


@functools.partial(jax.jit, static_argnames="temperature")
def sample(logits: jax.Array, seed: int, step: int, temperature: float) -> jax.Array:
    if temperature == 0:
        return logits.argmax(-1)
    best, tokens = jax.lax.top_k(logits, min(TOP_K, logits.shape[-1]))
    key = jax.random.fold_in(jax.random.key(seed), step)
    places = jax.random.categorical(key, (best - best[:, :1]) / temperature)
    return tokens[jnp.arange(len(tokens)), places]


def stream(
    args: argparse.Namespace,
    config: gpt2.Config,
    weights: gpt2.Weights,
    prompts: list[list[int]],
    decode: Callable[[list[int]], str],
) -> list[list[int]]:
    """Shows the texts as they grow, and returns each prompt's new tokens."""
    answers: list[list[int]] = [[] for _ in prompts]
    numbers, times = itertools.count(), []

    def texts() -> str:
        # Decoded whole, as a token may end in the middle of a character.
        pairs = enumerate(zip(prompts, answers, strict=True), 1)
        return "\n\n".join(f"[{n}] {decode(prompt + answer)}" for n, (prompt, answer) in pairs)

    steps = gpt2.generate(
        config,
        weights,
        prompts,
        lambda logits: sample(logits, args.seed, next(numbers), args.temperature),
        max_tokens=args.max_tokens,
        page_size=args.page_size,
    )
    with Live(Text(texts()), refresh_per_second=20, transient=True) as live:
        for tokens in steps:
            times.append(time.perf_counter())
            for row, token in tokens.items():
                answers[row].append(token)
            live.update(Text(texts()))
    print(texts(), end="\n\n")
    summary = f"{sum(map(len, answers))} tokens in {args.dtype} on {jax.devices()[0].device_kind}"
    # The first step reads the prompts, and the second compiles the decoding step.
    if seconds := np.diff(times[1:]).tolist():
        summary += f", {1000 * statistics.median(seconds):.1f} ms a step"
    print(summary)
    return answers


def find_difference(
    config: gpt2.Config, weights: gpt2.Weights, prompts: list[list[int]], answers: list[list[int]]
) -> str | None:
    """Attention is causal, so one pass over a finished text gives each step's greedy token."""
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True), 1):
        logits = gpt2.logits_without_cache(config, weights, np.array([prompt + answer[:-1]]))
        plain = logits[0, len(prompt) - 1 :].argmax(-1).tolist()
        for place, (ours, theirs) in enumerate(zip(answer, plain, strict=True), 1):
            if ours != theirs:
                return f"new token {place} of prompt {number} is {ours}, but {theirs} with no cache"
    return None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="default: three samples")
    add(
        "--model",
        default="openai-community/gpt2",
        help=f"a name on Hugging Face, or a folder with {', '.join(FILES)} (default: %(default)s)",
    )
    add("--max-tokens", type=int, default=48, help="new tokens a prompt (default: %(default)s)")
    add("--page-size", type=int, default=16, help="tokens a page (default: %(default)s)")
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="of the weights and the cache (default: float16 on a GPU without --check, or float32)",
    )
    add("--seed", type=int, default=0, help="of the sampling (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--temperature",
        type=float,
        default=0.8,
        help=f"of the sampling among the best {TOP_K} tokens; 0 is greedy (default: %(default)s)",
    )
    mode.add_argument(
        "--check",
        action="store_true",
        help="decode greedily, and compare with a plain jax.numpy forward pass that has no cache",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(arguments)
    for name, value in (("--max-tokens", args.max_tokens), ("--page-size", args.page_size)):
        if value < 1:
            parser.error(f"{name} must be positive, got {value}")
    if not 0 <= args.temperature < math.inf:
        parser.error(f"--temperature must be finite and not negative, got {args.temperature}")
    if not 0 <= args.seed < 2**31:
        parser.error(f"--seed must be from 0 to 2^31 - 1, got {args.seed}")
    for number, text in enumerate(args.prompts, 1):
        if text.encode(errors="replace").decode() != text:
            parser.error(f"prompt {number} isn't valid text in this locale's encoding: {text!r}")
    if args.check:
        args.temperature = 0.0
    if args.dtype is None:
        args.dtype = "float16" if jax.default_backend() == "gpu" and not args.check else "float32"

    try:
        config, weights, tokenizer = load(args.model, args.dtype)
    except Exception as error:  # The three libraries' errors share no narrower class.
        parser.error(f"can't load --model {args.model}: {error}")
    if args.page_size > config.positions:
        parser.error(f"--page-size must be at most {config.positions}, got {args.page_size}")
    # GPT-2 saw the end token before each document, so that stands for an empty prompt.
    prompts = [list(tokenizer.encode(text).ids) or [config.end_token] for text in args.prompts]
    try:
        gpt2.check_prompts(config, prompts, args.max_tokens)
    except ValueError as error:
        parser.error(f"{error}: shorten it, or lower --max-tokens")

    with jax.default_matmul_precision("highest" if args.check else None):
        answers = stream(args, config, weights, prompts, tokenizer.decode)
        if args.check:
            if difference := find_difference(config, weights, prompts, answers):
                sys.exit(f"check failed: {difference}")
            print("check passed: every token equals that of a forward pass with no cache")


if __name__ == "__main__":
    main()
