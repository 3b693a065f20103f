"""The cache of compiled rules on disk, which damage or a bad folder only slows."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from jax_fused._attention.rules import cache


def maker(value):
    return mock.Mock(return_value=value)


def test_the_cache_makes_each_value_once(cache_folder):
    makers = {"one": maker(b"first"), "two": maker(b""), "../three": maker(b"third")}
    for _ in range(2):
        assert [cache.cached(*pair) for pair in makers.items()] == [b"first", b"", b"third"]
    assert [make.call_count for make in makers.values()] == [1, 1, 1]
    assert len(list(cache_folder.iterdir())) == 3


DAMAGES = {
    "empty": lambda own, other: b"",
    "truncated": lambda own, other: own[:-1],
    "extended": lambda own, other: own + b"\0",
    "first_byte": lambda own, other: bytes([own[0] ^ 1]) + own[1:],
    "last_byte": lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
    "swapped": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_costs_one_compile(cache_folder, damage):
    cache.cached("key", maker(b"value"))
    (own,) = cache_folder.iterdir()
    cache.cached("other key", maker(b"other value"))
    (other,) = set(cache_folder.iterdir()) - {own}
    own.write_bytes(DAMAGES[damage](own.read_bytes(), other.read_bytes()))
    make = maker(b"value")
    assert [cache.cached("key", make) for _ in range(2)] == [b"value"] * 2
    assert make.call_count == 1


def test_a_folder_that_cant_be_made_costs_only_compiles(cache_folder):
    # Permissions would not stop a test that runs as root.
    cache_folder.write_bytes(b"a file")
    assert cache.cached("key", maker(b"value")) == b"value"
    assert cache_folder.read_bytes() == b"a file"


def test_a_file_that_cant_be_replaced_leaves_no_draft(cache_folder):
    cache.cached("key", maker(b"value"))
    (own,) = cache_folder.iterdir()
    own.unlink()
    own.mkdir()
    assert cache.cached("key", maker(b"again")) == b"again"
    assert list(cache_folder.iterdir()) == [own]


def test_a_process_with_no_home_has_no_cache(monkeypatch):
    for name in (cache.SWITCH, "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "home", mock.Mock(side_effect=RuntimeError("no home")))
    assert cache.cached("key", maker(b"value")) == b"value"


def test_the_cache_is_under_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.delenv(cache.SWITCH, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.cached("key", maker(b"value"))
    assert len(os.listdir(tmp_path / "jax_fused")) == 1


def test_a_failed_compile_is_not_stored(cache_folder):
    with pytest.raises(RuntimeError, match="no kernel"):
        cache.cached("key", mock.Mock(side_effect=RuntimeError("no kernel")))
    assert cache.cached("key", maker(b"value")) == b"value"


def test_concurrent_writers_leave_one_whole_file(cache_folder):
    values = [bytes([number]) * (2**20 + number) for number in range(8)]
    all_have_missed = threading.Barrier(len(values), timeout=60)

    def write_and_read(value):
        def make():
            all_have_missed.wait()
            return value

        return cache.cached("key", make), cache.cached("key", maker(b"a second compile"))

    with ThreadPoolExecutor(len(values)) as pool:
        written, read = zip(*pool.map(write_and_read, values), strict=True)
    assert list(written) == values
    assert set(read) <= set(values)
    assert len(list(cache_folder.iterdir())) == 1
