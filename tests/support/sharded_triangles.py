"""What each rank does in the tests of the sharded triangle update."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import trinorm
from support.accuracy import assert_as_accurate
from support.sharding import Usage, placed, refused, replicated, whole
from support.triangle_gradients import assert_same, draw, exact_gradients, gradients, has_backward, stages_in, trainable
from support.triangles import definition, exact
from trinorm.ops.triangle_multiply.sharded import exchange
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.launch import Launch, recording
from trinorm.runtime.verify import interpreter


def is_fused(stages):
    return (stages >= {"project", "finish"} or "gated" in stages) and has_backward(stages)


def by_rows(pairs, mesh):
    return placed(pairs, mesh, Shard(pairs.dim() - 3))


def sharded_step(mesh, x, weights, mask, dy, function=trinorm.triangle_multiply, **options):
    """The whole result and the whole gradients, from sharded x and whatever weights and mask are given."""
    x, weights, leaves = trainable(by_rows(x, mesh), weights)
    y = function(x, weights, mask, **options)
    y.backward(by_rows(dy.to(y.dtype), mesh))
    assert y.placements == x.grad.placements == x.placements
    assert all(type(leaf.grad) is type(leaf) and leaf.grad.dtype == leaf.dtype for leaf in leaves.values())
    return whole(y.detach()), {name: whole(leaf.grad) for name, leaf in leaves.items()}


def check_accuracy(mesh, *sizes, dtype=torch.float32, bias=True, autocast=None, memory=None, **options):
    """`sizes` are N, C and H. Returns the kernels that ran on this rank."""
    x, weights, mask, dy = draw(*sizes, mesh.device_type, dtype=dtype, gate=options.get("gate", "after"), bias=bias)
    under_autocast = torch.autocast(mesh.device_type, autocast, enabled=autocast is not None)
    with recording() as records:
        function = under_autocast(trinorm.triangle_multiply)
        y, ours = sharded_step(mesh, x, weights, placed(mask, mesh, Shard(1)), dy, function, memory=memory, **options)
    eager, arithmetic = under_autocast(definition), autocast or dtype
    expected = exact(x, weights, mask, **options)
    assert_as_accurate(y, eager(x, weights, mask, **options).to(y.dtype), expected, arithmetic=arithmetic)
    assert y.dtype == (dtype if options.get("add_input") else arithmetic)
    theirs = gradients(eager, x, weights, mask, dy, **options)
    expected = exact_gradients(x, weights, mask, dy, **options)
    # A bias has too few elements for its error to be compared alone, so all gradients count together and equally.
    joined = (
        torch.cat([found[name].double().flatten() / gradient.norm() for name, gradient in expected.items()])
        for found in (ours, theirs, expected)
    )
    assert_as_accurate(*joined, arithmetic=arithmetic, name="the gradients")
    return stages_in(records)


def check_exactly(mesh, length, hidden, batch, mask_form, weight_form, message_bytes, memory, **options):
    """In float64: training, inference and the in-place call."""
    x, weights, mask, dy = draw(length, 3, hidden, "cpu", batch=batch, dtype=torch.float64, gate=options["gate"])
    mask = {"none": None, "broadcast": mask[(0,) * len(batch)] > 0 if mask.numel() else mask}.get(mask_form, mask)
    given = mask
    if mask_form != "plain" and mask is not None:
        given = placed(mask, mesh) if mask_form == "replicated" else placed(mask, mesh, Shard(mask.dim() - 2))
    ours = replicated(weights, mesh) if weight_form == "replicated" else weights
    expected = exact(x, weights, mask, **options)
    with mock.patch.object(exchange, "MESSAGE_BYTES", message_bytes):
        y, found = sharded_step(mesh, x, ours, given, dy, memory=memory, **options)
        rows = by_rows(x, mesh)
        inferred = trinorm.triangle_multiply(rows, ours, given, memory=memory, **options)
        assert torch.equal(whole(rows), x)
        version = rows._version
        assert trinorm.triangle_multiply(rows, ours, given, inplace=True, memory=memory, **options) is rows
        assert rows._version > version
    for result in (y, inferred, rows):
        torch.testing.assert_close(whole(result), expected, atol=1e-10, rtol=1e-10)
    torch.testing.assert_close(found, exact_gradients(x, weights, mask, dy, **options), atol=1e-9, rtol=1e-9)


def check_update_scale(mesh):
    """Dropout masks by rows and by channels, whole or sharded."""
    x, weights, mask, dy = draw(5, 3, 2, "cpu", dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    rows, channels = (torch.rand(shape, generator=generator).double() for shape in ((1, 5, 1, 1), (5, 3)))
    for scale, given in ((rows, rows), (rows, by_rows(rows, mesh)), (channels, placed(channels, mesh))):
        y, found = sharded_step(mesh, x, weights, mask, dy, add_input=True, update_scale=given)
        options = {"add_input": True, "update_scale": scale}
        torch.testing.assert_close(y, exact(x, weights, mask, **options), atol=1e-10, rtol=1e-10)
        torch.testing.assert_close(found, exact_gradients(x, weights, mask, dy, **options), atol=1e-9, rtol=1e-9)


def check_strided_input(mesh):
    """Returns the kernels that ran."""
    x, weights, _, _ = draw(3, 8, 4, "cpu")
    stored = placed(x.transpose(2, 3).contiguous(), mesh, Shard(1))
    with recording() as records:
        trinorm.triangle_multiply(stored.transpose(2, 3), weights, add_input=True, inplace=True)
    expected = exact(x, weights, add_input=True)
    assert_as_accurate(whole(stored).transpose(2, 3), definition(x, weights, add_input=True), expected)
    return stages_in(records)


def check_large_fp16_sums(mesh):
    x, weights, _, _ = draw(20, 8, 4, "cpu", dtype=torch.float16)
    for side in ("left", "right"):
        getattr(weights, f"{side}_bias").copy_(torch.tensor([70.0, 60, -65, 50]))
        getattr(weights, f"{side}_gate_bias").fill_(10)
    y = trinorm.triangle_multiply(by_rows(x, mesh), weights)
    torch.testing.assert_close(whole(y).double(), exact(x, weights), atol=2e-2, rtol=2e-2)


def check_a_failing_kernel(mesh):
    """On rank 0 alone, for the last step. Returns this rank's warnings."""
    build = Launch.build
    forget_plans()

    def fail_on_one_rank(self):
        # The input's norm is the one whose gradient has a stride for each axis of the pairs.
        if mesh.get_rank() == 0 and self.name == "rows_norm_backward_kernel" and len(self.settings["strides"]) == 3:
            raise KernelUnavailable("no such instruction")
        build(self)

    with mock.patch.object(Launch, "build", fail_on_one_rank), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_accuracy(mesh, 2, 8, 4)
    forget_plans()
    return [str(warning.message) for warning in caught if "trinorm" in str(warning.message)]


def check_autograd(mesh):
    x, weights, mask, dy = draw(5, 4, 3, "cpu", dtype=torch.float64)
    expected = exact_gradients(x, weights, mask, torch.ones_like(dy))

    def checkpointed(*arguments):
        return checkpoint(trinorm.triangle_multiply, *arguments, use_reentrant=False)

    for function in (trinorm.triangle_multiply, checkpointed):
        rows, ours, leaves = trainable(by_rows(x, mesh), weights)
        # The sum's gradient is replicated and has zero strides, and the result is changed in place on the way.
        loss = function(rows, ours, mask).mul_(2).sum() / 2
        for _ in range(2):
            found = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True)
            assert_same(dict(zip(leaves, map(whole, found), strict=True)), expected, 1e-10)

    for name in ("x", "out_weight"):
        rows, ours, leaves = trainable(by_rows(x, mesh), weights)
        for other in leaves:
            leaves[other].requires_grad_(other == name)
        trinorm.triangle_multiply(rows, ours, mask).sum().backward()
        assert_same({name: whole(leaves[name].grad)}, {name: expected[name]}, 1e-10)

    rows = by_rows(x, mesh).requires_grad_() * 1
    loss = trinorm.triangle_multiply(rows, weights).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, rows, create_graph=True, retain_graph=True)
    rows.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def check_compiled(mesh):
    x, weights, mask, dy = draw(4, 4, 3, "cpu", dtype=torch.float64)

    def block(x, weights, mask, update=trinorm.triangle_multiply, norm=trinorm.layer_norm):
        return x + update(norm(x, (4,), weights.norm_in_weight), weights, mask)

    _, found = sharded_step(mesh, x, weights, mask, dy, torch.compile(block, backend="aot_eager"))
    plain = {"update": definition, "norm": torch.nn.functional.layer_norm}
    assert_same(found, gradients(block, x, weights, mask, dy, **plain), 1e-10)


def check_compat(mesh):
    x, _, mask, dy = draw(5, 4, 4, "cpu", dtype=torch.float64)
    shapes = {"p_in_weight": (8, 4), "g_in_weight": (8, 4), "p_in_bias": (8,), "p_out_weight": (4, 4)}
    named = {name: torch.randn(shape).double() for name, shape in (shapes | {"g_out_weight": (4, 4)}).items()}

    def run(x, named, dy):
        x, named = tree_map(lambda tensor: tensor.detach().requires_grad_(), (x, named))
        y = trinorm.compat.triangle_multiplicative_update(x, "incoming", mask, **named)
        return [whole(tensor) for tensor in (y, *torch.autograd.grad(y, [x, *named.values()], dy))]

    for ours in (named, replicated(named, mesh)):
        torch.testing.assert_close(run(by_rows(x, mesh), ours, by_rows(dy, mesh)), run(x, named, dy))


def check_data_parallel_module(mesh, wrapper):
    """Two replicas of two ranks each. The gradients are the mean over the two samples."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "rows"))
    module = trinorm.nn.TriangleMultiplication(4, 6, bias=True, dtype=torch.float64)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    model = copy.deepcopy(module)
    x, dy = torch.randn(2, 2, 5, 5, 4, dtype=torch.float64)
    module(x).backward(dy / 2)
    if wrapper == "fully_shard":
        from torch.distributed.fsdp import fully_shard

        wrapped = fully_shard(model, mesh=grid["data"])
    else:
        group = grid["data"].get_group() if wrapper == "ddp over replicas" else None
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    sample = grid["data"].get_local_rank()
    wrapped(by_rows(x[sample], grid["rows"])).backward(by_rows(dy[sample], grid["rows"]))
    for ours, theirs in zip(model.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


def refusals(mesh):
    """Returns the messages. With N = 2, the last rank has no rows."""
    x, weights, mask, _ = draw(2, 4, 4, "cpu")
    rows, messages, update = by_rows(x, mesh), [], trinorm.triangle_multiply
    grid = init_device_mesh("cpu", (1, mesh.size()))
    partial = DTensor.from_local(x, mesh, [Partial()], run_check=False)
    cut_weights = tree_map(lambda weight: placed(weight, mesh, Shard(0)), weights)
    trained = tree_map(lambda weight: weight.clone().requires_grad_(), weights)
    repeating = by_rows(x[..., :1], mesh).expand(x.shape)
    for kind, cause, arguments, options in [
        (ValueError, r"expected its rows to be sharded: \(Shard\(dim=1\),\)", (placed(x, mesh), weights), {}),
        (ValueError, "x has placements", (placed(x, mesh, Shard(2)), weights), {}),
        (ValueError, "x has placements", (partial, weights), {}),
        (ValueError, "one-dimensional", (placed(x, grid), weights), {}),
        (ValueError, r"x has shape \(1, 2, 1, 4\)", (by_rows(x[:, :, :1], mesh), weights), {}),
        (ValueError, "mask has placements", (rows, weights, placed(mask, mesh, Shard(2))), {}),
        (ValueError, "mask has shape", (rows, weights, mask[:, :1]), {}),
        (ValueError, "mask is on", (rows, weights, placed(mask, grid)), {}),
        (ValueError, "mask requires a gradient", (rows, weights, mask.clone().requires_grad_()), {}),
        (ValueError, "norm_in_weight has placements", (rows, cut_weights), {}),
        (TypeError, "norm_in_weight is a DTensor", (x, replicated(weights, mesh)), {}),
        (TypeError, "mask is a DTensor", (x, weights, placed(mask, mesh)), {}),
        (RuntimeError, "inplace=True gives no gradients", (rows, trained), {"inplace": True}),
        (ValueError, "may share memory", (repeating, weights), {"inplace": True}),
    ]:
        with refused(mesh, messages, kind, cause):
            update(*arguments, **options)
    too_long = DTensor.from_local(x, mesh, [Shard(1)], run_check=False, shape=x.shape, stride=x.stride())
    with refused(mesh, [], ValueError, r"x has local shape \(1, 2, 2, 4\)"):
        update(too_long, weights)
    assert torch.equal(whole(rows), x)
    return messages


def check_reordered_mesh(mesh):
    """DTensor cuts rows in the mesh's order, which need not be that of its process group."""
    backwards = DeviceMesh("cpu", mesh.mesh.flip(0))
    x, weights, _, _ = draw(5, 4, 4, "cpu", dtype=torch.float64)
    try:
        y = trinorm.triangle_multiply(by_rows(x, backwards), weights)
    except ValueError as error:
        assert "the order of its process group" in str(error)
    else:
        torch.testing.assert_close(y.to_local(), by_rows(exact(x, weights), backwards).to_local())


def usage(mesh, length, width, *, training=False, **options):
    """In pair tensors: this rank's peak above its inputs, what it sends, and what it keeps besides the result.

    In training, the peak and the traffic are those of both passes.

    The kernels are held back, because they allocate nothing and the interpreter would take minutes at this size.
    """
    assert interpreter.fault(True) is None  # its tensors must not be counted
    x, weights, _, dy = draw(length, width, width, "cpu", dtype=torch.bfloat16)
    rows, dy, launched = by_rows(x, mesh).requires_grad_(training), by_rows(dy, mesh), set()
    with (
        mock.patch.object(exchange, "MESSAGE_BYTES", 0),  # as at the sizes that need several cards
        mock.patch.object(Launch, "__call__", lambda launch, *_: launched.add(launch.name)),
        Usage(mesh) as used,
    ):
        y = trinorm.triangle_multiply(rows, weights, **options)
        kept = used.held - (0 if y is rows else y.to_local().nbytes)
        if training:
            y.backward(dy)
    assert launched >= {"project_kernel", "finish_kernel"}
    return used.peak / x.nbytes, used.sent / x.nbytes, kept / x.nbytes
