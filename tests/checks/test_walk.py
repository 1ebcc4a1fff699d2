"""Whatever holds a value, the checks find it: nothing is skipped, merged or refused."""

import collections
import dataclasses
import functools
import threading
import types

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import harness
from harness.errors import ToleranceWarning


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Plain.__init__


class EqualByName(Plain):
    def __eq__(self, other):
        return True


@dataclasses.dataclass
class Record:
    value: object


@dataclasses.dataclass(frozen=True)
class Terse:
    number: int = dataclasses.field(repr=False)


class Saving(nn.Linear):
    def __init__(self, value):
        super().__init__(1, 1, bias=False)
        nn.init.ones_(self.weight)
        self.value = value

    def get_extra_state(self):
        return {"amax": self.value}


def beside(container, value):
    container.extra = value
    return container


def in_object_array(value):
    array = numpy.empty(1, dtype=object)
    array[0] = value
    return array


def in_a_web(value):
    nodes = [Plain(value) for _ in range(14)]
    for node in nodes:
        node.peers = list(nodes)
    return nodes[0]


def good():
    return torch.ones(2)


HOLDERS = {
    "values": lambda x: {"a": x}.values(),
    "items": lambda x: {"a": x}.items(),
    "keys": lambda x: {x: 1}.keys(),
    "set": lambda x: {x, torch.zeros(2), "text"},
    "deque": lambda x: collections.deque([x]),
    "namespace": lambda x: types.SimpleNamespace(a=x),
    "proxy": lambda x: types.MappingProxyType({"a": x}),
    "UserDict": lambda x: collections.UserDict(a=x),
    "UserList": lambda x: collections.UserList([x]),
    "dataclass": Record,
    "plain object": Plain,
    "slots": Slotted,
    "an == that ignores it": EqualByName,
    "object array": in_object_array,
    "partial": lambda x: functools.partial(torch.add, x),
    "extra state": Saving,
    "cycles": in_a_web,
    "a key": lambda x: {x: 1},
    "the first of equal keys": lambda x: {good(): x, good(): good()},
    "a key that is an object": lambda x: {Plain(1): x},
    "keys of one repr": lambda x: {Terse(1): x, Terse(2): good()},
    "paths of one spelling": lambda x: types.SimpleNamespace(**{"a.value": x, "a": Record(good())}),
    "beside a UserDict": lambda x: beside(collections.UserDict(a=good()), x),
    "beside a dataclass": lambda x: beside(Record(good()), x),
    "beside a deque": lambda x: beside(type("Queue", (collections.deque,), {})([good()]), x),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_values_and_devices_are_checked_in(holder):
    hold = HOLDERS[holder]
    harness.assert_matches(hold(good() + 1e-7), hold(good()))
    with pytest.raises(AssertionError, match="Mismatched elements: 2 / 2"):
        harness.assert_matches(hold(good() * 2), hold(good()))
    harness.assert_on_device(hold(good()), "cpu")
    with pytest.raises(AssertionError, match="meta, expected cpu"):
        harness.assert_on_device([good(), hold(good().to("meta"))], "cpu")


@pytest.mark.ranks(2, device="cpu")
def test_replicas_are_checked_in_every_holder(world):
    for hold in HOLDERS.values():
        harness.assert_replicated(hold(good()))
        with pytest.raises(AssertionError, match="Mismatched elements: 2 / 2"):
            harness.assert_replicated(hold(good() + world.rank))
    with pytest.raises(AssertionError, match="1, expected 0"):
        harness.assert_replicated({good(): world.rank, good(): 7})


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM])
def test_packed_weights(world, layer):
    def quantized(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 4), nn.LayerNorm(4)))

    harness.assert_replicated(quantized(0))
    harness.assert_matches(quantized(0), quantized(0))
    with pytest.raises(AssertionError, match=r"0\._(packed_params|all_weight_values)"):
        harness.assert_replicated(quantized(world.rank))
    harness.assert_on_device(quantized(0)[0], "cpu")


@pytest.mark.ranks(2)
def test_state_that_is_keyed_by_sharded_parameters(world):
    whole = torch.arange(4.0, device=world.device)
    harness.assert_matches({distribute_tensor(whole, world.mesh(), [Shard(0)]): 1}, {whole: 1})
    harness.assert_replicated({whole: 1})


def test_weights_that_are_tied_differently():
    def tied(source):
        model = nn.ParameterDict({"a": torch.zeros(1), "b": torch.ones(1)})
        model["c"] = model[source]
        return model

    harness.assert_matches(tied("a"), tied("a"))
    with pytest.raises(AssertionError, match="c: the same tensor as a, expected the same tensor"):
        harness.assert_matches(tied("a"), tied("b"))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module():
    model = nn.Sequential(nn.Linear(2, 2))
    harness.assert_matches(torch.jit.script(model), model)
    with pytest.raises(AssertionError, match=r"0\.weight: "):
        harness.assert_matches(torch.jit.script(model), nn.Sequential(nn.Linear(2, 2)))


LOCK = threading.Lock()
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("actual", "expected", "other"),
    [
        (torch.tensor(0.5), numpy.float32(0.5), numpy.float32(0.6)),
        (numpy.int64(3), torch.tensor(3), torch.tensor(4)),
        (numpy.bool_(True), torch.tensor(True), torch.tensor(False)),
        (numpy.array(["a"]), numpy.array(["a"]), numpy.array(["b"])),
        (numpy.ma.array([1], mask=[1]), numpy.ma.array([2], mask=[1]), numpy.ma.array([1])),
        ({numpy.int64(1): 2}, {1: 2}, {2: 2}),
        ({1, "a"}, frozenset({"a", 1}), {1, "b"}),
        ({"a": 1, "b": 2}.keys(), {"b", "a"}, {"a"}),
        ({"a": 1, "b": 2}.items(), {"b": 2, "a": 1}.items(), {"a": 2, "b": 1}.items()),
        ({good(): 1, -good(): 2}, {-good(): 2, good(): 1}, {-good(): 1, good(): 2}),
        ({Terse(1): 0}, {Terse(1): 0}, {Terse(2): 0}),
        (Pair(1, 2), (1, 2), (2, 1)),
        (Plain(1), Plain(1), Slotted(1)),
        (Plain(LOCK), Plain(LOCK), Plain(threading.Lock())),
        (beside(collections.UserDict(a=1), good()), {"a": 1}, {"a": 2}),
        ({"mode": "a", "path": None}, {"mode": "a", "path": None}, {"mode": "b", "path": None}),
        (["a", "b"], ["a", "b"], ["a", "c"]),
    ],
)
def test_ordinary_values(actual, expected, other):
    harness.assert_matches(actual, expected)
    with pytest.raises(AssertionError, match="does not match"):
        harness.assert_matches(actual, other)


def test_state_outside_the_attributes_is_not_taken_for_equal():
    first, second = beside(KeyError("a"), 1), beside(KeyError("b"), 1)
    with pytest.raises(AssertionError, match="does not match"):
        harness.assert_matches(first, second)


def test_an_iterator_that_an_object_keeps_is_not_spent():
    holder = Plain(iter([1]))
    harness.assert_matches(holder, holder)
    assert list(holder.value) == [1]


@pytest.mark.ranks(2, device="cpu")
def test_labels_are_not_values(world):
    model = nn.Linear(1, 1)
    named = dict(model.named_parameters())
    views = [
        lambda: [(name, p.grad) for name, p in named.items()],
        lambda: [{"name": name, "grad": p.grad} for name, p in named.items()],
        lambda: list(enumerate(p.grad for p in named.values())),
        lambda: (list(named), [p.grad for p in named.values()]),
        lambda: {torch.ones(1): p.grad for p in named.values()},
        lambda: Plain(model.bias.grad),
    ]
    for view in views:
        with pytest.raises(AssertionError, match="compared nothing"):
            harness.assert_replicated(view())
        with pytest.raises(AssertionError, match="compared nothing"):
            harness.assert_matches(view(), view())
    model.bias.grad = torch.ones(1)  # and the weight is frozen
    for view in views:
        harness.assert_replicated(view())


def test_allowing_everything_leaves_nothing_to_check():
    with pytest.raises(AssertionError, match="allow covers every tensor"):
        harness.assert_on_device(nn.Linear(1, 1), "meta", allow="*")


TINY, RAMP = torch.full((8,), 1e-7), torch.arange(1.0, 9)


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (TINY * 2, TINY, {}),
        (TINY * 0, TINY, {}),
        (2e-7, 1e-7, {}),
        (TINY * 75, TINY * 150, {}),
        (TINY.to_sparse() * 2, TINY.to_sparse(), {}),
        ([TINY * 2, TINY * 0, 3], [TINY, TINY * 0, 3], {}),
        ([RAMP, RAMP * 2e-8], [RAMP, RAMP * 1e-8], {}),
        ([RAMP, TINY * RAMP.sin()], [RAMP, TINY * RAMP.cos()], {}),
        (RAMP * 2, RAMP, {"atol": 10}),
        (RAMP * 2, RAMP, {"rtol": 1}),
    ],
)
def test_a_tolerance_as_large_as_the_values_warns(actual, expected, options):
    with pytest.warns(ToleranceWarning, match="as large as the values.*atol=0") as seen:
        harness.assert_matches(actual, expected, **options)
    assert seen[0].filename == __file__
    with pytest.raises(AssertionError, match="does not match"):
        harness.assert_matches(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("error")
def test_zeros_noise_and_small_values_that_agree_do_not_warn():
    noise, other = TINY * RAMP.sin(), TINY * RAMP.cos()
    harness.assert_matches(TINY * 0, TINY * 0)
    harness.assert_matches(noise, TINY * 0)
    harness.assert_matches(noise, TINY * 0, atol=1e-3)
    harness.assert_matches(TINY * 1.00001, TINY)
    harness.assert_matches(torch.cat([RAMP, noise]), torch.cat([RAMP, other]))
    harness.assert_matches(
        {"weight": RAMP, "bias": noise}, {"weight": RAMP, "bias": other}, atol=1e-5
    )
    harness.assert_matches(RAMP + 0.4, RAMP, atol=0.5)
