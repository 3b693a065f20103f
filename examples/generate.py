"""Streams text from GPT-2 or SmolLM2 for many prompts, by continuous batching over paged keys."""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from rich.live import Live
from rich.text import Text
from serving import checkpoint
from serving.engine import Engine
from serving.model import Model, Weights, logits_without_cache
from serving.scheduler import Batch, Request, Scheduler

PROMPTS = (
    "The lighthouse keeper",
    "In 1969, after four days in space, the crew of Apollo 11",
    "To bake a good loaf of bread you need only flour, water, salt and time. The first step is",
)
TOP_K = 40


@functools.partial(jax.jit, static_argnames="temperature")
def sample(logits: jax.Array, batch: Batch, seed: int, temperature: float) -> jax.Array:
    """A draw is keyed by its request and position, so it doesn't depend on the scheduling."""
    if temperature == 0:
        return logits.argmax(-1)

    def draw(row: jax.Array, number: jax.Array, position: jax.Array) -> jax.Array:
        best, tokens = jax.lax.top_k(row, min(TOP_K, len(row)))
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), position)
        return tokens[jax.random.categorical(key, (best - best[0]) / temperature)]

    return jax.vmap(draw)(logits, jnp.asarray(batch.numbers), jnp.asarray(batch.lengths))


def time_steps(engine: Engine) -> list[float]:
    engine.warm_up()
    times = [time.perf_counter()]
    times += (time.perf_counter() for _ in engine.serve())
    return np.diff(times).tolist()


def stream(
    engine: Engine, requests: list[Request], decode: Callable[[list[int]], str]
) -> list[float]:
    """Shows the texts as they grow, and returns the seconds that each step took."""

    def texts() -> str:
        # Each is decoded whole, as a token may end in the middle of a character.
        return "\n\n".join(f"[{request.number}] {decode(request.tokens)}" for request in requests)

    with Live(get_renderable=lambda: Text(texts()), refresh_per_second=20, transient=True):
        seconds = time_steps(engine)
    print(texts(), end="\n\n")
    return seconds


def summarise(
    args: argparse.Namespace, requests: list[Request], scheduler: Scheduler, seconds: list[float]
) -> str:
    new = sum(len(request.answer) for request in requests)
    prompted = sum(len(request.prompt) for request in requests)
    return (
        f"{new} tokens in {args.dtype} on {jax.devices()[0].device_kind}, "
        f"{1000 * statistics.median(seconds):.1f} ms a step, "
        f"{new / sum(seconds):.1f} tokens a second\n"
        f"steps: {len(seconds)}, prompt tokens: {prompted}, shared: {scheduler.shared_tokens}, "
        f"{'float8 ' * args.float8}pages: {scheduler.pool_pages}, evictions: {scheduler.evictions}"
    )


def find_difference(model: Model, weights: Weights, requests: list[Request]) -> str | None:
    """Attention is causal, so one pass over a finished text gives each step's greedy token."""
    for request in requests:
        logits = logits_without_cache(model, weights, np.array(request.tokens[:-1]))
        plain = logits[len(request.prompt) - 1 :].argmax(-1).tolist()
        for place, (ours, theirs) in enumerate(zip(request.answer, plain, strict=True), 1):
            if ours != theirs:
                token = f"new token {place} of prompt {request.number}"
                return f"{token} is {ours}, but {theirs} with no cache"
    return None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="default: three samples")
    add(
        "--model",
        default="openai-community/gpt2",
        help="a GPT-2 or a Llama on Hugging Face, such as HuggingFaceTB/SmolLM2-135M, or a folder "
        f"with {', '.join(checkpoint.FILES)} (default: %(default)s)",
    )
    add("--max-tokens", type=int, default=48, help="new tokens a prompt (default: %(default)s)")
    add("--samples", type=int, default=1, help="answers to each prompt (default: %(default)s)")
    add("--compare", action="store_true", help="serve again with no shared pages, and time that")
    add("--batch-size", type=int, default=32, help="requests at once (default: %(default)s)")
    add("--step-tokens", type=int, default=128, help="most tokens a step (default: %(default)s)")
    add("--arrival-gap", type=int, default=0, help="steps between prompts (default: %(default)s)")
    add("--page-size", type=int, default=16, help="tokens a page (default: %(default)s)")
    add("--pool-pages", type=int, help="pages a layer (default: enough for a full batch)")
    add("--float8", action="store_true", help="keep the cache in float8")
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


def check_arguments(args: argparse.Namespace) -> None:
    for name in ("max_tokens", "samples", "batch_size", "step_tokens", "page_size", "pool_pages"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be positive, got {value}")
    if args.arrival_gap < 0:
        raise ValueError(f"--arrival-gap must not be negative, got {args.arrival_gap}")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be finite and not negative, got {args.temperature}")
    if not 0 <= args.seed < 2**31:
        raise ValueError(f"--seed must be from 0 to 2^31 - 1, got {args.seed}")
    if args.check and args.float8:
        raise ValueError("--check is not allowed with --float8, whose rounding changes the text")
    for number, text in enumerate(args.prompts, 1):
        if text.encode(errors="replace").decode() != text:
            raise ValueError(
                f"prompt {number} isn't valid text in this locale's encoding: {text!r}"
            )


def make_requests(
    args: argparse.Namespace, model: Model, prompts: list[list[int]]
) -> list[Request]:
    prompts = [prompt or [model.start_token] for prompt in prompts]
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) + args.max_tokens > model.positions:
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens, and with "
                f"{args.max_tokens} more it passes the model's {model.positions} positions: "
                "shorten it, or lower --max-tokens"
            )
    return [
        Request(i * args.samples + own + 1, prompt, args.max_tokens, i * args.arrival_gap)
        for i, prompt in enumerate(prompts)
        for own in range(args.samples)
    ]


def make_scheduler(
    args: argparse.Namespace, model: Model, requests: list[Request], shares_pages: bool = True
) -> Scheduler:
    try:
        return Scheduler(
            requests,
            model.end_tokens,
            batch_size=args.batch_size,
            step_tokens=args.step_tokens,
            page_size=args.page_size,
            pool_pages=args.pool_pages,
            shares_pages=shares_pages,
        )
    except ValueError as error:
        raise ValueError(f"{error}: raise --pool-pages, or lower --max-tokens") from error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(arguments)
    try:
        check_arguments(args)
    except ValueError as error:
        parser.error(str(error))
    if args.dtype is None:
        args.dtype = "float16" if jax.default_backend() == "gpu" and not args.check else "float32"
    try:
        model, weights, tokenizer = checkpoint.load(args.model, args.dtype)
    except Exception as error:  # The three libraries' errors share no narrower class.
        parser.error(f"can't load --model {args.model}: {error}")
    if args.page_size > model.positions:
        parser.error(f"--page-size must be at most {model.positions}, got {args.page_size}")
    try:
        prompts = [list(tokenizer.encode(text).ids) for text in args.prompts]
        requests = make_requests(args, model, prompts)
        scheduler = make_scheduler(args, model, requests)
    except ValueError as error:
        parser.error(str(error))

    temperature = 0.0 if args.check else args.temperature
    choose = functools.partial(sample, seed=args.seed, temperature=temperature)
    with jax.default_matmul_precision("highest" if args.check else None):
        engine = functools.partial(Engine, model, weights, choose=choose, float8=args.float8)
        seconds = stream(engine(scheduler), requests, tokenizer.decode)
        print(summarise(args, requests, scheduler, seconds))
        if args.compare:
            apart = make_requests(args, model, prompts)
            scheduler = make_scheduler(args, model, apart, shares_pages=False)
            seconds = time_steps(engine(scheduler))
            same = sum(a.answer == b.answer for a, b in zip(requests, apart, strict=True))
            print(f"with no shared pages, {same} of {len(apart)} texts are the same:")
            print(summarise(args, apart, scheduler, seconds))
        if args.check:
            if difference := find_difference(model, weights, requests):
                sys.exit(f"check failed: {difference}")
            print("check passed: every token equals that of a forward pass with no cache")


if __name__ == "__main__":
    main()
