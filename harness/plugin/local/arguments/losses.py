"""Noticing what pickling drops from the values that are sent to the ranks."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from harness.plugin.common import plans
from harness.plugin.common.reach import Origin, origin_of, own_attributes

_CUSTOM_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
keys = itertools.count()  # of all that ranks watch


class LossFinder:
    """A reducer for one pickle, in the pytest process. It looks at each object and changes none.

    ``suspects`` goes at the end of that pickle, where its entries refer to the ranks' copies.
    """

    def __init__(self) -> None:
        self.suspects: list[plans.Loss] = []
        self._is_done = False

    def __call__(self, value: Any) -> object:
        if isinstance(value, plans.Loss):
            self._is_done = True
        elif not self._is_done:
            self.suspects += _suspects(value)
        return NotImplemented


def _suspects(value: Any) -> Iterator[plans.Loss]:
    torch = sys.modules.get("torch")
    kind: type = type(value)
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        if value.grad_fn is not None:
            yield plans.Loss(next(keys), value, "the autograd graph of a tensor", if_gradient=True)
        if _has_hooks(value):
            yield plans.Loss(next(keys), value, "the hooks of a tensor")
        if value.device.type not in ("cpu", "meta"):
            yield plans.Loss(next(keys), value, f"the device of a tensor on {value.device}")
    elif torch and issubclass(kind, torch.optim.Optimizer) and _has_hooks(value):
        yield plans.Loss(next(keys), value, "the hooks of an optimizer")
    if _chooses_its_state(kind):
        for name, member in own_attributes(value).items():
            # What is private, or can be made again from the class, is taken for a cache.
            if member is not None and not name.startswith("_") and not hasattr(kind, name):
                what = f"the attribute {name!r} of a {kind.__name__}"
                yield plans.Loss(next(keys), value, what, if_missing=name)


def _has_hooks(value: Any) -> bool:
    from harness._compat.autograd import has_hooks  # only now is torch known to be imported

    return has_hooks(value)


@functools.lru_cache(4096)
def _chooses_its_state(kind: type) -> bool:
    if origin_of(kind.__module__) is Origin.CORE or issubclass(kind, type):
        return False
    choosers = (base for base in kind.__mro__[:-1] if vars(base).keys() & _CUSTOM_PICKLING)
    return any(base.__module__ != "torch.nn.modules.module" for base in choosers)
