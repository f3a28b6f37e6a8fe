import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from tokenloom.errors import DamagedError
from tokenloom.storage.local import scratch_folder, sweep_scratch
from tokenloom.storage.pieces import (
    FRAME_TOKENS,
    SPANS,
    find_piece,
    free_tokens,
    piece_writer,
    read_piece_table,
    read_tokens,
)
from tokenloom.storage.store import Store


def write_piece(store, *batches):
    with piece_writer(store) as piece:
        for ids in batches:
            piece.add(ids)
        piece.commit("key", "file", {}, {}, {})


def test_a_write_that_fails_half_way_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), piece_writer(store) as piece:
        piece.add(np.ones(3 * FRAME_TOKENS, np.int32))
        raise ZeroDivisionError
    assert store.keys("") == []
    assert find_piece(store, "key") is None


@pytest.mark.parametrize("largest", [255, 65_535, 65_536, 2**24])
def test_any_range_of_a_piece_reads_back_whatever_the_size_of_its_ids(store, largest):
    ids = np.random.default_rng(0).integers(0, largest + 1, 2 * FRAME_TOKENS + 5, dtype=np.int32)
    ids[7] = largest
    write_piece(store, ids[:100], ids[100:])
    ranges = [
        (0, len(ids)),
        (FRAME_TOKENS - 1, FRAME_TOKENS + 1),
        (FRAME_TOKENS, 2 * FRAME_TOKENS),
        (len(ids) - 1, len(ids)),
    ]
    for (start, end), found in zip(ranges, read_tokens(store, [("key", *each) for each in ranges]), strict=True):
        assert found.tolist() == ids[start:end].tolist()


@pytest.mark.parametrize("trouble", [None, "another machine", "a full disk"])
def test_a_piece_is_read_from_the_cache_if_it_could_be_kept_there(bucket, tmp_path, monkeypatch, trouble):
    store = Store(bucket)
    cached = replace(store, piece_cache=str(tmp_path / "cache"))
    if trouble != "another machine":
        (tmp_path / "cache").mkdir()
    disk = SimpleNamespace(total=10**12, free=10**9 if trouble == "a full disk" else 10**11)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    write_piece(cached, np.arange(9, dtype=np.int32))
    assert read_tokens(cached, [("key", 2, 5)])[0].tolist() == [2, 3, 4]
    store.delete_folder("pieces")
    assert find_piece(cached, "key") is None
    with pytest.raises(DamagedError) if trouble else nullcontext():
        assert read_tokens(cached, [("key", 2, 5)])[0].tolist() == [2, 3, 4]


def test_a_sweep_deletes_the_cache_of_a_killed_run_and_spares_a_living_one(tmp_path):
    killed = "import os, sys, pathlib; from tokenloom.storage.local import scratch_folder as make\n"
    killed += "with make(pathlib.Path(sys.argv[1])) as folder: (folder / 'left').touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
    with scratch_folder(tmp_path) as living:
        (living / "kept").touch()
        assert {path.name for path in tmp_path.glob("*/*")} == {"left", "kept"}
        sweep_scratch(tmp_path)
        assert [path.name for path in tmp_path.glob("*/*")] == ["kept"]
    assert not list(tmp_path.iterdir())


def test_a_flipped_bit_in_a_piece_never_becomes_a_token(store):
    write_piece(store, np.random.default_rng(0).integers(0, 256, 999, dtype=np.int32))
    data = bytearray(store.read("pieces/key/tokens.bin"))
    data[500] ^= 1
    store.write("pieces/key/tokens.bin", bytes(data))
    with pytest.raises(DamagedError, match=r"Delete .*pieces/key"):
        read_tokens(store, [("key", 0, 999)])


def test_tokens_that_vanish_during_a_run_are_explained(store):
    write_piece(store, np.arange(9, dtype=np.int32))
    free_tokens(store, "key")
    with pytest.raises(DamagedError, match="Run again to tokenize"):
        read_tokens(store, [("key", 0, 9)])


def test_an_empty_table_takes_no_object_and_reads_back_with_its_columns(store):
    empty = pa.table([pa.array([], pa.int64())] * 2, ["start", "tokens"])
    with piece_writer(store) as writer:
        piece = writer.commit("key", "file", {SPANS: empty}, {}, {})
    assert store.keys("pieces/key") == ["frames.parquet", "piece.json", "tokens.bin"]
    assert read_piece_table(store, piece, SPANS).equals(empty)
