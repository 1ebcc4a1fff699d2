"""A third party's backend: gloo, but its all_reduce takes the maximum for integer sums."""

import torch
import torch.distributed as dist


class Backend(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "third"

    def allreduce(self, tensors, options):
        if tensors[0].dtype is torch.int32:
            options.reduceOp = dist.ReduceOp.MAX
        return self._gloo.allreduce(tensors, options)

    def broadcast(self, tensors, options):
        raise NotImplementedError("no broadcast yet")


dist.Backend.register_backend("third", Backend, devices=["cpu"])
