"""Runs the code of docs/inference.md, whose three results all claim to be the same attention."""

import re
from pathlib import Path

import numpy as np
from support import oracle

PAGE = Path(__file__).parents[1] / "docs" / "inference.md"


def test_the_samples_match_the_oracle():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, names)
    *heads, lengths = (np.asarray(names[name]) for name in ("query", "keys", "values", "lengths"))
    expected, _ = oracle.dot_product_attention(*heads, key_value_seq_lengths=lengths)
    for name in ("decoded", "paged", "merged"):
        expected.check(names[name], name)
