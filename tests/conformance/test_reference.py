"""The references, pinned by literal values."""

import pytest
import torch
from torch.distributed import ReduceOp

from harness import reference

A, B, C = torch.tensor([1, 6, 3]), torch.tensor([4, 2, 3]), torch.tensor([7, 1, 6])


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ReduceOp.SUM, [12, 9, 12]),
        (ReduceOp(ReduceOp.AVG), [4, 3, 4]),
        (ReduceOp.PRODUCT, [28, 12, 54]),
        ("min", [1, 1, 3]),
        ("MAX", [7, 6, 6]),
        (ReduceOp.BAND, [0, 0, 2]),
        (ReduceOp.BOR, [7, 7, 7]),
        (ReduceOp.BXOR, [2, 5, 6]),
    ],
)
def test_reduce_ops(op, expected):
    assert plain(reference.all_reduce([A, B, C], op)) == [expected] * 3


def test_rooted_collectives():
    assert plain(reference.reduce([A, B], dst=1)) == [reference.UNSPECIFIED, [5, 8, 6]]
    assert plain(reference.broadcast([A, B], src=1)) == [[4, 2, 3]] * 2
    assert plain(reference.gather([A, B], dst=1)) == [None, [[1, 6, 3], [4, 2, 3]]]
    assert plain(reference.gather_single([A, B], dst=1)) == [None, [1, 6, 3, 4, 2, 3]]
    assert plain(reference.scatter([None, [A, B]], src=1)) == [[1, 6, 3], [4, 2, 3]]


def test_gathering_and_scattering():
    assert plain(reference.all_gather([A, B])) == [[[1, 6, 3], [4, 2, 3]]] * 2
    assert plain(reference.all_gather_into_tensor([A, B])) == [[1, 6, 3, 4, 2, 3]] * 2
    assert plain(reference.reduce_scatter([[A, B], [C, C]])) == [[8, 7, 9], [11, 3, 9]]
    assert plain(reference.reduce_scatter_tensor([A, B, C])) == [[12], [9], [12]]


def test_all_to_all():
    assert plain(reference.all_to_all([[A[0], A[1]], [B[0], B[1]]])) == [[1, 4], [6, 2]]
    assert plain(reference.all_to_all_single([A, B, C])) == [[1, 4, 7], [6, 2, 1], [3, 3, 6]]
    assert plain(reference.all_to_all_single([A, B], [[0, 3], [2, 1]])) == [[4, 2], [1, 6, 3, 3]]


def test_outputs_are_new_tensors():
    (output,) = reference.all_reduce([A])
    assert output.data_ptr() != A.data_ptr()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reference.all_reduce([A, B[:1]]), "one shape and dtype"),
        (lambda: reference.all_reduce([A, B], "mean"), "unknown reduce op"),
        (lambda: reference.broadcast([A, B], src=2), "pass the group rank"),
        (lambda: reference.reduce_scatter_tensor([A, B]), "does not split into 2"),
        (lambda: reference.all_to_all([[A], [B]]), "one item for each of 2"),
        (lambda: reference.all_reduce([A, B], "premul_sum"), "needs its factor"),
        (lambda: reference.all_reduce_coalesced([[A], [A, B]]), "equally many"),
        (lambda: reference.batch_isend_irecv([[A], [B]], [(0, 1)]), "more tensors than routes"),
        (lambda: reference.permute_tensor([A, B], [1, 1]), "each of 2 ranks once"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_premul_sum_scales_each_term():
    op = torch.distributed._make_nccl_premul_sum(0.5)
    assert plain(reference.all_reduce([A.float(), B.float()], op)) == [[2.5, 4, 3]] * 2


def test_bools_nans_and_complex_numbers():
    flags = [torch.tensor([True, True, False]), torch.tensor([True, False, False])]
    assert reference.all_reduce(flags)[0].view(torch.uint8).tolist() == [1, 1, 0]
    assert plain(reference.all_reduce(flags, "min")[0]) == [True, False, False]
    for terms in ([torch.nan, 1.0], [1.0, torch.nan]):
        assert reference.all_reduce([*map(torch.tensor, terms)], "max")[0].isnan()
    assert plain(reference.all_reduce([torch.tensor(1 + 2j), torch.tensor(3j)])[0]) == 1 + 5j


def test_other_dimensions_and_scalars():
    rows = [A.view(1, 3), B.view(1, 3)]
    assert plain(reference.all_gather_single(rows, dim=1)[0]) == [[1, 6, 3, 4, 2, 3]]
    assert plain(reference.all_gather_single([A[0], B[0]])[1]) == [1, 4]
    assert plain(reference.reduce_scatter_single([*rows, C.view(1, 3)], dim=1)[1]) == [[9]]


def test_coalesced_forms():
    lists = [[A[:2], B[:2]], [C[:2], A[1:]]]
    assert plain(reference.all_reduce_coalesced(lists, "max")) == [[[7, 6], [6, 3]]] * 2
    assert plain(reference.all_gather_coalesced(lists)[0]) == [[[1, 6], [4, 2]], [[7, 1], [6, 3]]]
    assert plain(reference.all_gather_into_tensor_coalesced(lists)[1]) == [
        [1, 6, 7, 1],
        [4, 2, 6, 3],
    ]
    assert plain(reference.reduce_scatter_tensor_coalesced(lists)) == [[[8], [10]], [[7], [5]]]


def test_in_place_forms_return_what_they_were_given():
    for collective, options, expected in (
        (reference.all_reduce_, ["max"], [4, 6, 3]),
        (reference.broadcast_, [1], [4, 2, 3]),
    ):
        inputs = [A.clone(), B.clone()]
        outputs = collective(inputs, *options)
        assert [*map(id, outputs)] == [*map(id, inputs)]
        assert plain(inputs) == [expected] * 2
    lists = [[A.clone()], [B.clone()]]
    assert reference.all_reduce_coalesced_(lists)[1][0] is lists[1][0]
    assert plain(lists) == [[[5, 8, 6]]] * 2


def test_out_forms_fill_their_buffers_also_stacked():
    out = [torch.zeros(2, 3, dtype=A.dtype) for _ in range(2)]
    assert reference.all_gather_into_tensor_out([A, B], out=out)[1] is out[1]
    assert plain(out) == [[[1, 6, 3], [4, 2, 3]]] * 2
    out = [torch.zeros(1, dtype=A.dtype) for _ in range(3)]
    reference.reduce_scatter_tensor_out([A, B, C], "min", out=out)
    assert plain(out) == [[1], [1], [3]]


def test_messages():
    assert plain(reference.isend([None, B, None], src=1, dst=2)) == [None, None, [4, 2, 3]]
    routes = [(0, 1), (2, 1), (0, 2)]
    assert plain(reference.batch_isend_irecv([[A, B], [], [C]], routes)) == [
        [],
        [[1, 6, 3], [7, 1, 6]],
        [[4, 2, 3]],
    ]
    assert plain(reference.permute_tensor([A[0], B[0], C[0]], [1, 2, 0])) == [7, 1, 4]
    assert reference.barrier([0.5, 2.0, 1.0]) == [2.0, 2.0, 2.0]


def test_objects():
    objects = ["a", {"b": 1}]
    assert reference.all_gather_object(objects) == [["a", {"b": 1}]] * 2
    assert reference.all_gather_object(objects)[0][1] is not objects[1]
    assert reference.gather_object(objects, dst=1) == [None, ["a", {"b": 1}]]
    assert reference.broadcast_object_list([[None], ["x"]], src=1) == [["x"], ["x"]]
    assert reference.scatter_object_list([None, objects], src=1) == [["a"], [{"b": 1}]]
    assert reference.recv_object_list([None, objects], src=1, dst=0) == [["a", {"b": 1}], None]


def test_gradients_are_those_of_the_summed_losses():
    inputs, seeds = [A.float(), B.float()], [torch.ones(3), torch.full((3,), 4.0)]
    gradients = reference.gradients
    assert plain(gradients(reference.all_reduce, inputs, seeds)) == [[5, 5, 5]] * 2
    assert plain(gradients(reference.all_reduce_, inputs, seeds, "avg")) == [[2.5] * 3] * 2
    assert plain(gradients(reference.broadcast, inputs, seeds, src=1)) == [[0, 0, 0], [5, 5, 5]]
    assert plain(gradients(reference.reduce, inputs, [None, seeds[1]], 1, "product")) == [
        [16, 8, 12],
        [4, 24, 12],
    ]
    assert not inputs[0].requires_grad


def test_cuda_comm():
    comm = reference.comm
    assert plain(comm.broadcast(A, [0, 1])) == [[1, 6, 3]] * 2
    assert plain(comm.broadcast_coalesced([A[0], B], [0, 1])) == [[1, [4, 2, 3]]] * 2
    assert plain(comm.reduce_add([A, B])) == [5, 8, 6]
    assert plain(comm.reduce_add_coalesced([[A, C[0]], [B, C[1]]])) == [[5, 8, 6], 8]
    assert plain(comm.scatter(A, [0, 1])) == [[1, 6], [3]]
    assert plain(comm.scatter(A[:1], [0, 1])) == [[1]]
    assert plain(comm.scatter(A, [0, 1], [1, 2])) == [[1], [6, 3]]
    assert plain(comm.gather([A.view(1, 3), B[:1].view(1, 1)], dim=1)) == [[1, 6, 3, 4]]


def test_a_constant_output_adds_no_gradient():
    def sum_on_the_first(inputs):
        return [inputs[0] + inputs[1], torch.zeros(1)]

    seeds = [torch.tensor([3.0]), torch.tensor([5.0])]
    found = reference.gradients(sum_on_the_first, [torch.ones(1)] * 2, seeds)
    assert [each.item() for each in found] == [3, 3]
