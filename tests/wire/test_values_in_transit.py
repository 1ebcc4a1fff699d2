"""What a pickle keeps on its way to a rank."""

import gc
import glob
import os
import pickle
import platform

import numpy as np
import psutil
import pytest
import torch

import harness
from harness.wire.bulk import LEAST_BYTES
from harness.wire.parcels import pack, pack_for_all_ranks

BASE = np.arange(24).reshape(4, 6)


def sent(value):
    return pack(value, "it").open()


@pytest.mark.parametrize(
    "view",
    [
        BASE[::2, 1::3],
        BASE[::-1],
        BASE.T[1],
        np.asfortranarray(BASE)[1:, ::2],
        BASE.view(np.uint8)[:, 8::16],
        np.broadcast_to(BASE[0], (3, 6)),
        np.lib.stride_tricks.sliding_window_view(BASE[1], 3),
        torch.arange(24).view(4, 6)[:, ::2].numpy()[::-1],
        np.zeros(3, dtype=[("a", "i2"), ("b", "f8")])["b"],
        np.arange(4).astype("datetime64[D]")[::2],
        BASE[1, 2, ...],
    ],
    ids=lambda view: str(view.strides),
)
def test_a_view_keeps_its_layout(view):
    copy = sent(view)
    assert (copy.tolist(), copy.dtype, copy.strides) == (view.tolist(), view.dtype, view.strides)
    assert copy.flags.writeable == view.flags.writeable


def test_views_still_share_their_base():
    base, row, column = sent([BASE, BASE[1], BASE[:, 2]])
    base[1, 2] = -1
    assert row[2] == column[1] == -1 != BASE[1, 2]


class Marker:
    pass


MARKER, STATEFUL = Marker(), Marker()
STATEFUL.count = 1


def test_only_an_object_with_a_name_and_no_state_travels_by_that_name():
    assert sent(MARKER) is MARKER
    assert sent(STATEFUL) is not STATEFUL
    first, again, other = sent([nameless := object(), nameless, object()])
    assert first is again is not other


LARGE = 10_000_003  # float32 elements: more than glibc ever takes from its heap


def private_megabytes():
    return psutil.Process().memory_info().rss / 1e6 - psutil.Process().memory_info().shared / 1e6


@pytest.mark.parametrize("elements", [LEAST_BYTES // 4, LEAST_BYTES // 4 + 1008, LARGE])
def test_each_receiver_of_a_large_value_has_its_own_as_it_was_packed(elements):
    tensor, array = torch.arange(elements, dtype=torch.float32), np.arange(elements)[::-1]
    parcel = pack_for_all_ranks([tensor, tensor[1::2], array, b"x" * elements * 4], "it")
    expected = tensor.clone(), array.copy()
    tensor.zero_()
    by_another_machine = pickle.loads(pickle.dumps(parcel, pickle.HIGHEST_PROTOCOL))
    for each in (parcel, parcel, by_another_machine):
        whole, odd, numbers, text = each.open()
        assert torch.equal(whole, expected[0]) and (numbers == expected[1]).all()
        assert text == b"x" * elements * 4
        whole.fill_(-1)
        numbers.fill(-1)
        assert (odd == -1).all()
        assert (whole.resize_(elements * 2)[:elements] == -1).all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="elsewhere each rank has a copy")
def test_ranks_share_a_large_argument_until_they_write_to_it():
    def use(world, tensor, array):
        before = private_megabytes()
        if world.rank == 0:
            tensor.add_(1)
        world.gather(None)
        return tensor.min().item(), array.max(), private_megabytes() - before

    writer, reader = harness.run(use, torch.ones(LARGE), np.ones(LARGE, np.float32))
    assert (writer[:2], reader[:2]) == ((2, 1), (1, 1))
    assert writer[2] > 35 and reader[2] < 5  # so the writer had no copy before either


def test_no_process_keeps_a_large_argument_after_the_call():
    def count_files(world=None, *_):
        return sum("harness-value" in os.path.realpath(f) for f in glob.glob("/proc/self/fd/*"))

    gc.collect()
    assert harness.run(count_files, torch.ones(LEAST_BYTES)) == [1, 1]
    assert [*harness.run(count_files), count_files()] == [0, 0, 0]
