"""Times PyTorch's kernels in the same way as ours."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import Call


class TorchCall(Call):
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = self.trace = self.lower = function

    def start(self) -> Any:
        return self._function()

    def wait(self, result: Any) -> Any:
        torch.cuda.synchronize()
        return result
