"""What a pickle keeps on its way to a rank."""

import numpy as np
import pytest
import torch

from harness.wire.parcels import pack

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
