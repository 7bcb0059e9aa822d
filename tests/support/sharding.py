"""Sharded models on CPU ranks."""

import pytest
import torch
from torch.distributed import fsdp

needs_fully_shard = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="fully_shard came with torch 2.6")


def parallelize(net, mesh, first, last):
    """Split the two named linear layers over the tensor-parallel ranks, and shard them over the others."""
    from torch.distributed.tensor import parallel

    if mesh["tensor_parallel"].size() > 1:
        plan = {first: parallel.ColwiseParallel(), last: parallel.RowwiseParallel()}
        parallel.parallelize_module(net, mesh["tensor_parallel"], plan)
    for name in (first, last):
        fsdp.fully_shard(net.get_submodule(name), mesh=mesh["data_parallel"])
    return net


def whole_weights(net):
    with torch.no_grad():
        return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in net.parameters()]
