"""What each rank does in the tests of the norms on DTensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import trinorm
from support.accuracy import assert_as_accurate
from support.sharding import Usage, placed, refused, whole
from trinorm.runtime.plan.launch import recording

# Each function of (x, residual, weight, bias), with x of shape (2, 5, 6), beside its definition.
FORMS = {
    "layer_norm": (
        lambda x, r, w, b: [trinorm.layer_norm(x, 6, w, b)],
        lambda x, r, w, b: [F.layer_norm(x, (6,), w, b)],
    ),
    "rms_norm": (
        lambda x, r, w, b: [trinorm.rms_norm(x, 6, w, 1e-5, weight_offset=1)],
        lambda x, r, w, b: [F.rms_norm(x, (6,), w + 1, 1e-5)],
    ),
    "add_layer_norm": (
        lambda x, r, w, b: trinorm.add_layer_norm(x, r, 6, w, b),
        lambda x, r, w, b: [F.layer_norm(x + r, (6,), w, b), x + r],
    ),
    "add_rms_norm": (
        lambda x, r, w, b: trinorm.add_rms_norm(x, r, 6, w, 1e-5),
        lambda x, r, w, b: [F.rms_norm(x + r, (6,), w, 1e-5), x + r],
    ),
    "layer_norm_transpose": (
        lambda x, r, w, b: [trinorm.layer_norm_transpose(x, w, b, layout="bnd->dbn")],
        lambda x, r, w, b: [F.layer_norm(x, (6,), w, b).permute(2, 0, 1)],
    ),
}


def draw(dtype, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 5, 6), (2, 5, 6), (6,), (6,))]


def results_and_gradients(function, tensors, counting):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with counting:
        results = function(*leaves)
    results = [whole(result) for result in results]
    torch.manual_seed(1)
    upstream = [torch.randn(result.shape).bfloat16().to(result) for result in results]
    gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True)
    return [*results, *(whole(gradient) for gradient in gradients if gradient is not None)]


def check_form(mesh, name, dims, dtype, replicate_weights):
    """`dims` has the dimension that each of the mesh's shards, or None. Returns whether a kernel ran."""
    if len(dims) == 2:
        mesh = init_device_mesh(mesh.device_type, (2, mesh.size() // 2))
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    (ours, definition), tensors = FORMS[name], draw(dtype, mesh.device_type)
    given = [placed(tensor, mesh, *placements) for tensor in tensors[:2]]
    given += [placed(tensor, mesh) if replicate_weights else tensor for tensor in tensors[2:]]
    usage = Usage(mesh)
    counted = results_and_gradients(ours, given, usage)
    assert not usage.collectives
    with recording() as records:
        found = results_and_gradients(ours, given, torch.enable_grad())
    eager = results_and_gradients(definition, tensors, torch.enable_grad())
    exact = results_and_gradients(definition, [tensor.double() for tensor in tensors], torch.enable_grad())
    for results in (counted, found):
        for result, theirs, expected in zip(results, eager, exact, strict=True):
            assert_as_accurate(result, theirs, expected)
    return bool(records)


def check_in_place(mesh):
    x, residual, weight, _ = draw(torch.float32)
    rows, stream = (placed(tensor, mesh, Shard(1)) for tensor in (x, residual))
    versions = rows._version, stream._version
    y, total = trinorm.add_rms_norm(rows, stream, 6, weight, inplace=True)
    assert y is rows and total is stream
    assert rows._version > versions[0] and stream._version > versions[1]
    torch.testing.assert_close([whole(y), whole(total)], [F.rms_norm(x + residual, (6,), weight), x + residual])


def check_autograd(mesh):
    x, residual, weight, bias = draw(torch.float32)
    rows, stream = (placed(tensor, mesh, Shard(0)).requires_grad_() for tensor in (x, residual))
    weight.requires_grad_()
    trinorm.add_layer_norm(rows, stream, 6, weight, bias)[1].sum().backward()
    assert weight.grad is None
    assert torch.equal(whole(rows.grad), torch.ones_like(x))

    trinorm.layer_norm(rows, 6, weight, bias).mul_(2).sum().backward()
    torch.testing.assert_close(weight.grad, 2 * F.layer_norm(x, (6,)).sum((0, 1)))

    changed = rows * 1
    y = trinorm.layer_norm(changed, 6)
    z, total = trinorm.add_layer_norm(rows, stream, 6)
    for result, read in ((y, changed), (z, total)):
        read.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def refusals(mesh):
    x, residual, weight, _ = draw(torch.float32)
    rows, messages = placed(x, mesh, Shard(0)), []
    partial = DTensor.from_local(x, mesh, [Partial()], run_check=False)
    for kind, cause, arguments in [
        (ValueError, r"other than the normalized \[2\]", (placed(x, mesh, Shard(2)), None, 6)),
        (ValueError, r"other than the normalized \[1, 2\]", (placed(x, mesh, Shard(1)), None, (5, 6))),
        (ValueError, "input has placements", (partial, None, 6)),
        (ValueError, "residual has placements", (rows, placed(residual, mesh, Shard(1)), 6)),
        (TypeError, "residual is a plain tensor", (rows, residual, 6)),
        (ValueError, "weight has placements", (rows, None, 6, placed(weight, mesh, Shard(0)))),
        (ValueError, "weight has shape", (rows, None, 6, weight[:5])),
        (TypeError, "weight is a DTensor", (x, None, 6, placed(weight, mesh))),
    ]:
        with refused(mesh, messages, kind, cause):
            trinorm.add_layer_norm(*arguments)
    return messages
