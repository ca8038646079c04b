"""What each rank does in the tests of sharded triangle attention."""

from functools import partial

import torch
from torch.distributed.tensor import Shard

from support.attention import fused_triangle, plain_triangle, random_weights, with_gradients
from support.sharded_triangles import by_rows
from support.sharding import placed, refused, whole
from trinorm.runtime.plan.launch import recording


def check(mesh, length, dtype, tolerance, scale_shape=None, memory=None, **options):
    """Training and the in-place call, against one process in float64. Returns the kernels that ran on this rank."""
    device = mesh.device_type
    x, dy = torch.randn(2, 1, length, length, 16, device=device).to(dtype)
    weights, mask = random_weights(16, 2, 8, device, dtype), torch.rand(1, length, length, device=device) > 0.3
    options["update_scale"] = scale_shape and torch.rand(scale_shape, device=device).to(dtype)
    exact = with_gradients(
        lambda x, **given: plain_triangle(x, given, mask, **options), {"x": x, **weights}, torch.float64, dy
    )

    fused = partial(fused_triangle, mask=placed(mask, mesh, Shard(1)), memory=memory, **options)
    with recording() as records:
        tensors = {"x": by_rows(x, mesh), **weights}
        ours = with_gradients(lambda x, **given: fused(x, given), tensors, upstream=by_rows(dy, mesh))
    assert ours["y"].placements == ours["x"].placements == tensors["x"].placements
    assert fused(tensors["x"], weights, inplace=True) is tensors["x"]
    for name, found in [*ours.items(), ("y", tensors["x"])]:
        assert whole(found).double().dist(exact[name]) <= tolerance * exact[name].norm() + 1e-12, name
    return {launch.name for launch, _ in records}


def refusals(mesh):
    x, weights, messages = torch.randn(1, 2, 2, 16), random_weights(16, 2, 8, "cpu"), []
    with refused(mesh, messages, ValueError, "x has placements"):
        fused_triangle(placed(x, mesh, Shard(2)), weights, node="ending")
    with refused(mesh, messages, ValueError, "mask has shape"):
        fused_triangle(by_rows(x, mesh), weights, torch.ones(3, 3))
    return messages
