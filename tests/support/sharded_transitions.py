"""Each rank's part of the tests of the transition on DTensors."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from support.sharding import Usage, placed, refused, whole
from support.transitions import definition, draw, ours, step
from trinorm.runtime.plan.launch import recording


def check_step(mesh, dims, mask_form, replicate_weights):
    """`dims` has the dimension that each of the mesh's shards, or None. Returns whether a kernel ran."""
    if len(dims) == 2:
        mesh = init_device_mesh(mesh.device_type, (2, mesh.size() // 2))
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    tensors, dy = draw((2, 5, 3), (6, 10, 4), "cpu"), torch.randn(2, 5, 3, 4)
    mask = torch.rand((2, 5, 3) if mask_form == "sharded" else (5, 1))
    given = {name: placed(tensor, mesh) if replicate_weights else tensor for name, tensor in tensors.items()}
    given["x"] = placed(tensors["x"], mesh, *placements)
    own_mask = mask if mask_form == "plain" else placed(mask, mesh, *(placements if mask_form == "sharded" else ()))
    with Usage(mesh) as usage:
        assert ours(**given, mask=own_mask).placements == tuple(placements)
    assert not usage.collectives
    with recording() as records:
        results = step(ours, given, placed(dy, mesh, *placements), mask=own_mask)
    torch.testing.assert_close(
        {name: whole(t) for name, t in results.items()}, step(definition, tensors, dy, mask=mask)
    )
    return bool(records)


def check_in_place(mesh):
    tensors = draw((5,), (6, 10, 6), "cpu")
    x = placed(tensors["x"], mesh, Shard(0))
    given = tensors | {"x": x, "up_weight": tensors["up_weight"].clone().requires_grad_()}
    y = ours(**given)
    with torch.no_grad():
        assert ours(**given, add_input=True, inplace=True) is x
    torch.testing.assert_close(whole(x), definition(**tensors, add_input=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def refusals(mesh):
    tensors, messages = draw((4, 4), (6, 10, 6), "cpu"), []
    x, up = tensors["x"], tensors["up_weight"]
    for changes, kind, cause in [
        ({"x": placed(x, mesh, Shard(2))}, ValueError, "x has placements"),
        ({"x": DTensor.from_local(x, mesh, [Partial()])}, ValueError, "x has placements"),
        ({"x": x, "up_weight": placed(up, mesh)}, TypeError, "up_weight is a DTensor"),
        ({"up_weight": placed(up, mesh, Shard(0))}, ValueError, "up_weight has placements"),
        ({"mask": placed(torch.ones(4, 4), mesh, Shard(1))}, ValueError, "mask has placements"),
    ]:
        given = tensors | {"x": placed(x, mesh, Shard(0))} | changes
        with refused(mesh, messages, kind, cause):
            ours(**given)
    return messages
