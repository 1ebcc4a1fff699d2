"""However the host reads a download, it must wait first, and after that it finds the values."""

import ctypes
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import cuda
from torch.nn.utils.rnn import pack_padded_sequence

import harness

pytestmark = pytest.mark.ranks(1, device="simcuda")
VALUES = [3, 2, 1]


def download(host=None):
    source = torch.tensor(VALUES).cuda()
    if host is None:
        return source.to("cpu", non_blocking=True)
    return host.copy_(source, non_blocking=True)


def assert_needs_a_wait(start, read):
    host = start()
    cuda.synchronize()
    assert read(host) == VALUES
    host = start()
    with pytest.raises(harness.StreamRace, match="host-race"):
        read(host)


THROUGH_TORCH = {
    "lengths": lambda host: pack_padded_sequence(
        torch.ones(3, 3, device="cuda"), host
    ).batch_sizes.tolist(),
    "safetensors": lambda host: safetensors.torch.load(safetensors.torch.save({"a": host}))[
        "a"
    ].tolist(),
    "tensor_split": lambda host: [len(torch.ones(9).tensor_split(host[i:])[0]) for i in range(3)],
}
THROUGH_NUMPY = {
    "tolist": lambda array: array.tolist(),
    "an index": lambda array: [array[0], array[1], array[-1]],
    "a loop": list,
    "arithmetic": lambda array: (array + 0).tolist(),
    "a function": lambda array: np.concatenate([array]).tolist(),
    "a view": lambda array: array.reshape(1, 3)[0, ::-1].tolist()[::-1],
    "pickle": lambda array: pickle.loads(pickle.dumps(array)).tolist(),
}


@pytest.mark.parametrize("name", THROUGH_TORCH)
def test_a_read_with_no_op_of_its_own(world, name):
    assert_needs_a_wait(download, THROUGH_TORCH[name])


@pytest.mark.parametrize("name", THROUGH_NUMPY)
def test_an_array_is_judged_when_it_is_read(world, name):
    def taken_before():
        host = torch.zeros(3, dtype=torch.int64, pin_memory=True)
        array = host.numpy()
        download(host)
        return array

    assert_needs_a_wait(taken_before, THROUGH_NUMPY[name])
    assert_needs_a_wait(lambda: download().numpy(), THROUGH_NUMPY[name])


def test_an_array_may_be_read_beside_a_download(world):
    host = torch.zeros(6, dtype=torch.int64, pin_memory=True)
    array = host.numpy()
    download(host[3:])
    assert (array[:3].sum(), array[2], np.shape(array), array[4:].shape) == (0, 0, (6,), (2,))
    cuda.synchronize()
    assert repr(array) == "array([0, 0, 0, 3, 2, 1])"
    assert type(array * 2) is np.ndarray
    array += 1
    assert torch.utils.data.default_collate([array]).tolist() == [[1, 1, 1, 4, 3, 2]]


def test_registered_memory(world):
    host = torch.zeros(3, dtype=torch.int64)
    cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    try:
        assert_needs_a_wait(lambda: download(host), lambda _: (host + 0).tolist())
    finally:
        cuda.cudart().cudaHostUnregister(host.data_ptr())


def test_a_read_through_an_address_cannot_pass_by_luck(world):
    host = download()
    memory = (ctypes.c_int64 * 3).from_address(host.data_ptr())
    assert list(memory) == [-1] * 3
    cuda.current_stream().synchronize()
    assert list(memory) == VALUES


def test_the_gpu_finds_a_download_without_the_host_waiting(world):
    host = download()
    assert (host.cuda(non_blocking=True) + 0).tolist() == VALUES
    host[:2].copy_(torch.tensor([7, 8]).cuda(), non_blocking=True)
    host[1:].copy_(torch.full((2,), 9, device="cuda"), non_blocking=True)
    cuda.synchronize()
    assert host.tolist() == [7, 9, 9]


@pytest.mark.ranks(1, device="simcuda", allow_hazards=["host-race"])
def test_an_allowed_race_reads_the_values(world):
    assert download().tolist() == VALUES
