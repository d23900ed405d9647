import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import photo, slashed, weights_in, write, write_set

from quickvit.data import cache, parallel, preprocess
from quickvit.messages import UserError
from quickvit.training.interrupt import stop_requests


@pytest.fixture
def decodes(monkeypatch):
    paths = []
    read = preprocess.read_photo
    monkeypatch.setattr(preprocess, "read_photo", lambda path, *args: paths.append(path) or read(path, *args))
    return paths


def assert_pixels_are_the_files(split):
    (pixels,) = split.photos.read([np.arange(len(split))])
    np.testing.assert_array_equal(pixels, [split.photos.view.pixels(path) for path in split.photos.paths])


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_each_photo_is_decoded_once_until_it_changes(data, load, decodes):
    load()
    load()
    assert len(decodes) == len(set(decodes)) == 40
    decodes.clear()
    edited = data / "train/cat/3.jpg"
    before = edited.stat()
    photo(99).save(edited)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    write(data, "train/dog/new.jpg")
    (data / "train/cat/0.jpg").unlink()
    train = load().train
    assert sorted(map(slashed, decodes)) == ["data/train/cat/3.jpg", "data/train/dog/new.jpg"]
    assert train.class_counts.tolist() == [14, 16]
    assert_pixels_are_the_files(train)


@pytest.mark.parametrize("platform", [pytest.param("linux", marks=pytest.mark.posix("Windows cannot fork")), "darwin"])
def test_processes_and_threads_keep_the_order(load, monkeypatch, platform):
    monkeypatch.setattr(parallel, "sys", type("System", (), {"platform": platform}))
    train = load(write_set("data", train=40, val=2)).train
    assert train.photos.mapped is not None
    assert_pixels_are_the_files(train)


def test_no_shared_memory_is_needed(load, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", refuse)
    assert len(load(write_set("data", train=40, val=2)).train) == 80


def test_the_cache_stays_within_its_limit_and_spares_other_files(load):
    write("cache", "mine/photo.jpg")
    limit = 110_000
    for name in "abcd":
        assert load(write_set(name), cache_dir="cache", cache_gb=limit / 1e9).train.photos.mapped is not None
        assert size_of("cache") - size_of("cache/mine") <= limit
    assert Path("cache/mine/photo.jpg").exists()


def test_a_full_disk_falls_back_to_streaming(data, load, monkeypatch):
    write_row = cache._write_row
    monkeypatch.setattr(cache, "_write_row", lambda file, row, pixels: row < 5 and write_row(file, row, pixels))
    train = load().train
    assert train.photos.mapped is None
    assert_pixels_are_the_files(train)
    monkeypatch.setattr(cache, "_write_row", write_row)
    assert load().train.photos.mapped is not None


@pytest.mark.parametrize(("name", "change"), [("pixels", -100), ("pixels", 100), ("index.npy", -100)])
def test_a_torn_cache_heals(data, load, name, change):
    load(cache_dir="cache")
    for path in Path("cache").glob(f"*/{name}"):
        os.truncate(path, path.stat().st_size + change)
    write(data, "train/cat/new.jpg")
    assert_pixels_are_the_files(load(cache_dir="cache").train)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("flags", [{"cache_gb": 0}, {"cache_dir": "a-file/cache"}])
def test_streaming_trains_the_same_weights(clone, data, flags):
    Path("a-file").touch()
    assert "streaming" in clone.train(output_dir="streamed", **flags).err
    assert "read from the cache" in clone.train().err
    torch.testing.assert_close(weights_in("streamed/last.pth"), weights_in("weights/last.pth"), atol=0, rtol=0)


def die_on_three(number):
    if number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return bytes(10**6)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, decoding uses threads")
def test_a_killed_worker_is_an_error_and_not_a_hang():
    with stop_requests(), pytest.raises(UserError, match="process died"):
        list(parallel.ordered_map(die_on_three, range(20), workers=2, processes=True))
