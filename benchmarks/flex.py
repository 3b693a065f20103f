"""PyTorch's FlexAttention as a peer: from worker processes, or from an earlier report.

It is slow to compile, so each rule has a worker, and they all compile at once. After that a worker
uses the GPU only to answer a request. Requests and answers are lines of JSON.
"""

import base64
import contextlib
import dataclasses
import importlib.util
import json
import select
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks import child
from benchmarks.case import Case
from benchmarks.compare import SAMPLE_SHAPE
from benchmarks.timing import Contender, Timing

NAME = "FlexAttention"
_COMPILE_SECONDS = 360
_ANSWER_SECONDS = 30


def is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def encode(sample: np.ndarray) -> str:
    return base64.b64encode(sample.astype("<f2").tobytes()).decode()


def decode(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").reshape(SAMPLE_SHAPE)


class Worker:
    """The parent's end of a `benchmarks.flex_worker`."""

    def __init__(self, command: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed in `close`)
        # The workers fill the cores already, so none needs a pool of compilers.
        environment = child.environment(TORCHINDUCTOR_COMPILE_THREADS="1")
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, text=True
        )
        self._failure = ""
        self.has_gpu = True

    def _receive(self, seconds: float) -> Any:
        is_readable = select.select([self._process.stdout], [], [], max(seconds, 0))[0]
        if is_readable and (line := self._process.stdout.readline()):
            return json.loads(line)
        # A worker that is late would otherwise use the GPU in the middle of other timings.
        self._process.kill()
        self._process.wait()
        self._log.seek(0)
        last_words = self._log.read()[-1000:].decode(errors="replace")
        self._failure = f"the worker {'ended' if is_readable else 'timed out'}: {last_words}"
        return None

    def wait_until_compiled(self, deadline: float) -> None:
        self.has_gpu = self._receive(deadline - time.monotonic()) != "no GPU"

    def ask(self, question: str, mode: str) -> Any:
        if not self._failure:
            # If the worker has ended, reading finds that out and says why.
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([question, mode]), file=self._process.stdin, flush=True)
            answer = self._receive(_ANSWER_SECONDS)
        if self._failure or "error" in answer:
            raise RuntimeError(self._failure or answer["error"])
        return answer["value"]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()


@dataclasses.dataclass(frozen=True)
class _Remote:
    worker: Worker
    mode: str

    def kernel_us(self) -> float:
        return self.worker.ask("kernel_us", self.mode)

    def wall_us(self) -> float:
        return self.worker.ask("wall_us", self.mode)


@dataclasses.dataclass(frozen=True)
class Peer:
    samples: list[np.ndarray]  # `compare.sample` of each of its results, in the order of ours
    timed: Contender | Timing
    note: str = ""


class Peers:
    """Finds FlexAttention's side of each case, and keeps `records` for a later run to use."""

    def __init__(self, card: str, earlier: dict[str, Any] | None = None) -> None:
        self._card = card
        self._workers: dict[str, Worker] = {}
        self._deadline = 0.0
        self.records = dict(earlier or {})

    def start(self, cases: Iterable[Case]) -> None:
        modes: dict[str, set[str]] = {}
        for case in cases:
            if case.flex_rule:
                modes.setdefault(case.flex_rule, set()).add(case.mode)
        for rule, wanted in modes.items():
            self._workers[rule] = Worker(child.command("flex_worker", rule, *sorted(wanted)))
        self._deadline = time.monotonic() + _COMPILE_SECONDS

    def wait_until_compiled(self) -> None:
        for worker in self._workers.values():
            worker.wait_until_compiled(self._deadline)

    def find(self, case: Case) -> Peer | None:
        if case.flex_rule is None:
            return None
        if (worker := self._workers.get(case.flex_rule)) and worker.has_gpu:
            samples = worker.ask("samples", case.mode)
            return Peer(list(map(decode, samples)), _Remote(worker, case.mode))
        if not (record := self.records.get(f"{case.flex_rule}, {case.mode}")):
            return None
        if record["card"] != self._card:
            raise ValueError(f"its earlier times are from another card, {record['card']}")
        note = f"{NAME}'s time is from an earlier run, so the two sides did not take turns."
        return Peer(list(map(decode, record["samples"])), Timing(**record["timing"]), note)

    def record(self, case: Case, peer: Peer, timing: Timing) -> None:
        self.records[f"{case.flex_rule}, {case.mode}"] = {
            "card": self._card,
            "timing": dataclasses.asdict(timing),
            "samples": list(map(encode, peer.samples)),
        }

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
