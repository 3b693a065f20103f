"""examples/serving/scheduler.py, with a pool that stores the tokens themselves as its model."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.examples import import_example

scheduling = import_example("serving.scheduler")
Request, Scheduler = scheduling.Request, scheduling.Scheduler
END = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 11


def answer_alone(request):
    answer = []
    while len(answer) < request.max_tokens and END not in answer:
        answer.append(next_token(request.prompt + answer))
    return answer


def serve(scheduler):
    """Returns each step's count of new tokens, by request."""
    pool, steps = np.full((scheduler.pool_pages, scheduler.page_size), -1), []
    while batch := scheduler.next_batch():
        assert len(batch.tokens) in scheduler.sizes
        counts = np.diff(batch.cu_seqlens)
        rows = np.repeat(np.arange(len(counts)), counts)
        assert len(rows), "a step must make progress"
        columns, slots = np.divmod(batch.positions[: len(rows)], scheduler.page_size)
        pool[batch.tables[rows, columns], slots] = batch.tokens[: len(rows)]
        seen = [pool[x].ravel()[:n] for x, n in zip(batch.tables, batch.lengths, strict=True)]
        scheduler.record([next_token(tokens.tolist()) for tokens in seen])
        steps.append({x: n for x, n in zip(batch.numbers, counts, strict=True) if n})
    return steps


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            # With few kinds of token, many prompts start alike.
            st.lists(st.integers(1, 2), min_size=1, max_size=20),
            st.integers(1, 12),
            st.integers(0, 15),
        ),
        min_size=1,
        max_size=8,
    ),
    st.integers(1, 6),
    st.integers(1, 24),
    st.integers(1, 5),
    st.integers(0, 8),
)
def test_each_request_gets_the_answer_it_would_alone(asked, rows, step_tokens, page_size, spare):
    requests = [Request(number, *fields) for number, fields in enumerate(asked)]
    longest = max(len(x.prompt) + x.max_tokens - 1 for x in requests)
    scheduler = Scheduler(
        requests,
        [END],
        batch_size=rows,
        step_tokens=step_tokens,
        page_size=page_size,
        pool_pages=-(-longest // page_size) + spare,
    )
    serve(scheduler)
    assert [x.answer for x in requests] == list(map(answer_alone, requests))
    assert sorted(scheduler.pool.free) == list(range(scheduler.pool_pages))


def test_a_long_prompt_comes_in_chunks_beside_the_decodes():
    requests = [Request(1, [1, 2], 5), Request(2, [3] * 9, 2, 1), Request(3, [4], 1, 10**12)]
    steps = serve(Scheduler(requests, [], batch_size=4, step_tokens=5, page_size=4))
    assert steps == [{1: 2}, {1: 1, 2: 4}, {1: 1, 2: 4}, {1: 1, 2: 1}, {1: 1, 2: 1}, {3: 1}]


def test_samples_of_one_prompt_take_in_its_full_pages_once():
    def steps(**options):
        requests = [Request(number, [5] * 9 + [number], 1) for number in (1, 2, 3)]
        return serve(Scheduler(requests, [], batch_size=3, step_tokens=30, page_size=4, **options))

    assert steps() == [{1: 10, 2: 2, 3: 2}]
    assert steps(shares_pages=False) == [{1: 10, 2: 10, 3: 10}]


def test_in_a_full_pool_the_newest_request_starts_again_later():
    requests = [Request(1, [1], 4), Request(2, [2], 4)]
    scheduler = Scheduler(requests, [], batch_size=2, step_tokens=8, page_size=2, pool_pages=2)
    assert serve(scheduler) == [{1: 1, 2: 1}, {1: 1, 2: 1}, {1: 1}, {1: 1}, {2: 3}, {2: 1}]
    assert scheduler.evictions == 1
