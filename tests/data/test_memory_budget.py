import multiprocessing
import tempfile
import threading
import time
import weakref

import filelock
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ocd.data import memory_budget
from ocd.data.images import encode_png, read_image
from ocd.data.memory_budget import THREAD_BUDGET_BYTES, WORKER_BUDGET_BYTES, reserve_memory
from ocd.data.prefetch import map_with_prefetch

IMAGE = encode_png(np.zeros((100, 100, 3), np.uint8))
IMAGE_BYTES = 100 * 100 * 16


@pytest.mark.parametrize("budget, expected", [(IMAGE_BYTES // 2, 1), (3 * IMAGE_BYTES, 3)])
def test_prefetch_keeps_only_the_images_that_fit_the_budget(monkeypatch, budget, expected):
    monkeypatch.setattr(memory_budget, "THREAD_BUDGET_BYTES", budget)
    live_images = weakref.WeakValueDictionary()

    def count_live_images(index):
        live_images[index] = image = read_image(IMAGE)
        time.sleep(0.01)
        return image and len(live_images)

    assert max(map_with_prefetch(count_live_images, range(20), threads=16)) <= expected


def test_prefetch_runs_small_images_concurrently():
    barrier = threading.Barrier(4, timeout=60)
    indices = map_with_prefetch(lambda _: read_image(IMAGE) and barrier.wait(), range(4), threads=4)
    assert sorted(indices) == [0, 1, 2, 3]


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 2 * THREAD_BUDGET_BYTES), max_size=3), max_size=12))
def test_growing_reservations_never_deadlock(tasks):
    def reserve_each(byte_counts):
        for byte_count in byte_counts:
            with reserve_memory(byte_count):
                time.sleep(0.001)
        return byte_counts

    assert list(map_with_prefetch(reserve_each, tasks, threads=6)) == tasks


def test_a_failed_task_releases_its_reservation():
    with pytest.raises(ZeroDivisionError), reserve_memory(THREAD_BUDGET_BYTES):
        raise ZeroDivisionError
    assert len(list(map_with_prefetch(read_image, [IMAGE], threads=1))) == 1


def test_a_large_task_changes_pillows_block_size_only_while_it_runs():
    expected = Image.core.get_block_size()
    with reserve_memory(THREAD_BUDGET_BYTES):
        assert Image.core.get_block_size() > 32 * 2**20
    assert Image.core.get_block_size() == expected


def test_a_worker_process_locks_out_the_others_for_a_large_image(monkeypatch, tmp_path):
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    with reserve_memory(IMAGE_BYTES):
        assert not list(tmp_path.iterdir())
    with reserve_memory(WORKER_BUDGET_BYTES):
        (path,) = tmp_path.iterdir()
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(path).acquire(blocking=False)
    with filelock.FileLock(path).acquire(blocking=False):
        pass
