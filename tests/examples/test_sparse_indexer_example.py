"""examples/sparse_indexer.py, at a size that trains in seconds."""

import re

import pytest
from support.examples import load_example

TINY = ["--length=64", "--count=4", "--steps=200"]


@pytest.fixture(scope="module")
def example():
    return load_example("sparse_indexer")


def shares(output):
    """Of the keys that were found and the answers that were right, at each step that is printed."""
    return [tuple(map(float, row)) for row in re.findall(r"(\S+)% +(\S+)%$", output, re.MULTILINE)]


def test_the_indexer_learns_to_find_the_key(example, capsys, tmp_path):
    example.main([*TINY, f"--plot={tmp_path / 'lists.png'}"])
    first, *_, last = shares(capsys.readouterr().out)
    assert max(first) < 35 and min(last) > 90
    assert (tmp_path / "lists.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "argument", ["--count=0", "--seed=-1", "--plot=lists.txt", "--plot=no/a.png"]
)
def test_bad_input_is_named_before_training(example, capsys, argument):
    with pytest.raises(SystemExit):
        example.main([argument])
    assert f"error: {argument.partition('=')[0]} must" in capsys.readouterr().err
