"""Draws the pictures of docs/rules.md. Each is named after a variable in that page's samples."""

import inspect
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from jax_fused import mods

FOLDER = Path(__file__).parent
LENGTH = 64


def thumbnail(rule: Callable[..., Any]) -> Figure:
    figure = Figure(figsize=(1.6, 1.6))
    ax = figure.add_axes((0.01, 0.01, 0.98, 0.98))
    if len(inspect.signature(rule).parameters) == 4:
        mods.plot(LENGTH, mask_mod=rule, ax=ax)
    else:
        mods.plot(LENGTH, score_mod=rule, ax=ax)
        figure.axes[-1].set_visible(False)  # The colour bar would be too small to read.
    ax.set(xticks=[], yticks=[], xlabel="", ylabel="", position=(0.01, 0.01, 0.98, 0.98))
    return figure


def main() -> None:
    page = (FOLDER.parent / "rules.md").read_text()
    names: dict[str, Any] = {}
    for sample in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(sample, names)
    for name in re.findall(r"\(rules/(\w+)\.png\)", page):
        figure = names[name] if isinstance(names[name], Figure) else thumbnail(names[name])
        figure.savefig(drawn := io.BytesIO(), dpi=82)
        # A palette keeps the files small.
        Image.open(drawn).convert("RGB").quantize(64).save(FOLDER / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
