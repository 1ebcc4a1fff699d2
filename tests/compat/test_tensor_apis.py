"""_compat's pytree, tensors, modes, modules and shapes, none of which needs a group."""

import warnings

import pytest
import torch
from torch import nn

from harness._compat import modes, modules, pytree, shapes, tensors


def test_pytree():
    tree = {"a": [1, "x"], "b": (2,)}
    assert pytree.tree_leaves(tree) == [1, "x", 2]
    assert pytree.tree_map_only(int, str, tree) == {"a": ["1", "x"], "b": ("2",)}


def test_default_tolerances():
    assert tensors.default_tolerances(torch.float32) == (1.3e-6, 1e-5)
    assert tensors.default_tolerances(torch.tensor(1)) == (0, 0)


def test_subclasses():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise RuntimeError("refused")

    refusing = torch.ones(1).as_subclass(Refusing)
    with tensors.without_subclass_overrides():
        assert not refusing.is_nested
    assert issubclass(tensors.FakeTensor, torch.Tensor)
    assert not tensors.is_traceable_wrapper_subclass(torch.ones(1))


def test_sparse_values():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the checks of invariants
        uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1, 2])
    assert tensors.sparse_values(uncoalesced).tolist() == [1, 2]


class Log(modes.OpWatcher):
    def __init__(self):
        super().__init__()
        self.ops, self.written = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert isinstance(op, modes.OpOverload)
        self.ops.append(op)
        self.written += modes.written_arguments(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def test_a_watcher_sees_copies_unless_they_are_unwatched():
    x = torch.ones(2, 2).t()
    with Log() as log:
        with modes.unwatched():
            x.neg()
        x.double().reshape(4)
    assert set(log.ops) == set(modes.COPYING_OPS)


def test_written_arguments():
    x, out = torch.ones(2), torch.ones(2)
    with Log() as log:
        torch.add(x.neg_(), 1, out=out)
    assert [*map(id, log.written)] == [id(x), id(out)]


def test_one_graph_serves_all_sizes_under_a_watcher():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return shapes.lookup_backend("eager")(graph, inputs)

    @torch.compile(backend=backend, dynamic=True, fullgraph=True)
    def scaled(x, y, factor):
        return x.sum() + y.sum() * factor.item()

    with Log(), shapes.symbolic_sizes():
        assert scaled(torch.ones(3), torch.ones(3), torch.tensor(2)) == 9
        assert scaled(torch.ones(4), torch.ones(5), torch.tensor(3)) == 19
    assert len(graphs) == 1


def test_a_modules_tables():
    norm = nn.BatchNorm1d(2, affine=False)
    assert isinstance(norm, modules.BatchNorm)
    assert modules.own_parameters(norm) == {"weight": None, "bias": None}
    assert modules.own_buffers(norm) == dict(norm.named_buffers())
    assert modules.children(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert set(modules.TABLES) <= vars(norm).keys()


def test_extra_state():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return 3

    assert modules.extra_state(Counting(1, 1)) == {"_extra_state": 3}
    assert modules.extra_state(nn.Linear(1, 1)) == {}


@pytest.mark.filterwarnings("ignore")  # quantized tensors are deprecated
def test_packed_weights():
    weight = torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    assert modules.packed_weights(packed)[0].dequantize().equal(torch.ones(2, 2))
    assert modules.packed_weights(weight) is None
