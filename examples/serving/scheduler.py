"""Decides which tokens each step takes in, and hands out the pages. It runs on the host."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from serving.pages import Contents, PagePool


@dataclasses.dataclass(eq=False)
class Request:
    number: int
    prompt: list[int]
    max_tokens: int
    arrival: int = 0  # the first step that may serve it
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # how many of its tokens those pages hold

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def most_cached(self) -> int:
        """The answer's last token is never taken in."""
        return len(self.prompt) + self.max_tokens - 1


class Batch(NamedTuple):
    """One step's new tokens, end to end. Row `b` has those from `cu_seqlens[b]` to the next."""

    tokens: np.ndarray  # [size]
    positions: np.ndarray  # [size]
    cu_seqlens: np.ndarray  # [rows + 1]
    lengths: np.ndarray  # [rows], counting the new tokens
    tables: np.ndarray  # [rows, table_width]
    numbers: np.ndarray  # [rows], of the requests


class Scheduler:
    """Serves the oldest requests first, so a long prompt never holds up an answer under way.

    With `shares_pages`, a request takes over the full pages of any other that starts alike. That is
    all that `paged_attention` needs to read them once.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        end_tokens: Collection[int],
        *,
        batch_size: int,
        step_tokens: int,
        page_size: int,
        pool_pages: int | None = None,
        shares_pages: bool = True,
    ) -> None:
        needs = [math.ceil(request.most_cached / page_size) for request in requests]
        for request, need in zip(requests, needs, strict=True):
            if pool_pages is not None and need > pool_pages:
                raise ValueError(
                    f"prompt {request.number} and its answer may need {need} pages, "
                    f"but the pool has {pool_pages}"
                )
        # No array is made larger than these requests can fill.
        self.rows = min(batch_size, step_tokens, len(requests))
        self.step_tokens = min(step_tokens, sum(request.most_cached for request in requests))
        ample = sum(sorted(needs)[-self.rows :])
        self.pool_pages = ample if pool_pages is None else min(pool_pages, ample)
        self.page_size, self.table_width = page_size, max(needs)
        self.end_tokens, self.shares_pages = end_tokens, shares_pages

        self.pool = PagePool(self.pool_pages)
        self.waiting = collections.deque(sorted(requests, key=lambda request: request.arrival))
        self.running: list[Request] = []  # Row `b` of a batch is `running[b]`.
        self.clock = self.evictions = self.shared_tokens = 0

    @property
    def sizes(self) -> tuple[int, int]:
        """A step that only decodes is padded to the first, and any other to the second."""
        return self.rows, self.step_tokens

    def empty_batch(self, size: int) -> Batch:
        shapes = size, size, self.rows + 1, self.rows, (self.rows, self.table_width), self.rows
        return Batch(*(np.zeros(shape, np.int32) for shape in shapes))

    def next_batch(self) -> Batch | None:
        """The next step's work, or None when every request has been answered."""
        if not self.running:
            if not self.waiting:
                return None
            self.clock = max(self.clock, self.waiting[0].arrival)
        self._grow_running()
        self._admit_waiting()
        self.clock += 1

        size = self.rows if self._backlog() <= self.rows else self.step_tokens
        batch, start = self.empty_batch(size), 0
        for row, request in enumerate(self.running):
            # An earlier row's pages will do, as a step writes all its keys before it reads any.
            self._share_pages(request)
            new = request.tokens[request.cached :][: size - start]
            end, length = start + len(new), request.cached + len(new)
            batch.tokens[start:end] = new
            batch.positions[start:end] = range(request.cached, length)
            batch.cu_seqlens[row + 1 :] = end
            batch.lengths[row], batch.numbers[row] = length, request.number
            batch.tables[row, : len(request.pages)] = request.pages
            for index in range(request.cached // self.page_size, length // self.page_size):
                self.pool.publish(request.pages[index], self._contents(request, index))
            start, request.cached = end, length
        return batch

    def record(self, chosen: Sequence[int]) -> None:
        """Takes the token that was chosen for each row of the last batch."""
        for request, token in list(zip(self.running, chosen, strict=False)):
            # In the middle of a prompt, the next token is already known.
            if request.cached == len(request.tokens):
                request.answer.append(token)
                if token in self.end_tokens or len(request.answer) == request.max_tokens:
                    self._release(request)

    def _backlog(self) -> int:
        return sum(len(request.tokens) - request.cached for request in self.running)

    def _contents(self, request: Request, index: int) -> Contents:
        tokens = request.tokens[index * self.page_size : (index + 1) * self.page_size]
        return request.pages[index - 1] if index else None, tuple(tokens)

    def _share_pages(self, request: Request) -> None:
        """The last token is always taken in, since its logits are needed."""
        full = (len(request.tokens) - 1) // self.page_size if self.shares_pages else 0
        for index in range(request.cached // self.page_size, full):
            if (page := self.pool.share(self._contents(request, index))) is None:
                return
            self.pool.give_back(request.pages[index : index + 1])
            request.pages[index : index + 1] = [page]
            self.shared_tokens += (index + 1) * self.page_size - request.cached
            request.cached = (index + 1) * self.page_size

    def _take_pages(self, request: Request) -> bool:
        """Gives the request room for all its tokens so far, if the pool has that much."""
        missing = math.ceil(len(request.tokens) / self.page_size) - len(request.pages)
        if missing > len(self.pool.free):
            return False
        request.pages += [self.pool.take() for _ in range(missing)]
        return True

    def _forget(self, request: Request) -> None:
        self.pool.give_back(request.pages)
        request.pages, request.cached = [], 0

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self._forget(request)

    def _grow_running(self) -> None:
        """In a full pool the newest request gives way, and later takes in its tokens again."""
        while not all(map(self._take_pages, self.running)):
            newest = self.running[-1]
            self._release(newest)
            self.waiting.appendleft(newest)
            self.evictions += 1

    def _admit_waiting(self) -> None:
        while (
            self.waiting
            and self.waiting[0].arrival <= self.clock
            and len(self.running) < self.rows
            and self._backlog() < self.step_tokens
        ):
            request = self.waiting[0]
            self._share_pages(request)
            if not self._take_pages(request):
                self.shared_tokens -= request.cached
                return self._forget(request)
            self.running.append(self.waiting.popleft())
