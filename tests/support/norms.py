"""The norms written out apart from the package, and a check of a call's results and gradients against them."""

import torch
import torch.nn.functional as F

import trinorm
from support.accuracy import assert_as_accurate
from trinorm.runtime.plan.launch import recording

CENTERS = {"layer_norm": True, "rms_norm": False}


def draw(*shape, device, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)


def by_formula(x, dims, weight, bias, eps, center):
    axes = tuple(range(-dims, 0))
    x = x - x.mean(axes, keepdim=True) if center else x
    y = x / (x.square().mean(axes, keepdim=True) + eps).sqrt()
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def by_torch(x, dims, weight, bias, eps, center):
    shape = x.shape[x.dim() - dims :]
    return F.layer_norm(x, shape, weight, bias, eps) if center else F.rms_norm(x, shape, weight, eps)


def unfused(norm, dtype, x, residual, weight, bias, *, center, dims, eps, weight_offset, sum_dtype, layout):
    """The output and the sum, computed in `dtype`, with the sum rounded as the stream holds it."""
    total = x.to(dtype) if residual is None else x.to(dtype) + residual.to(dtype)
    total = total + (total.float().to(sum_dtype).to(dtype) - total).detach()
    source, target = (side.index("d") for side in layout.split("->")) if layout else (-1, -1)
    weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (weight, bias))
    scale = None if weight is None else weight + weight_offset
    return norm(total.movedim(source, -1), dims, scale, bias, eps, center).movedim(-1, target), total


def check(
    function, x, residual=None, weight=None, bias=None, *, dims=1, eps=1e-5, upstream=torch.randn_like, **options
):
    """Calls `trinorm.<function>`, and judges each result and gradient beside torch's own in fp32, rounded once.

    `upstream` makes the gradient that reaches a result. Returns the names of the kernels that ran.
    """
    center, adds = "layer_norm" in function, function.startswith("add_")
    tensors = {"input": x, "residual": residual, "weight": weight, "bias": bias}
    arguments = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    leaves = {name: tensor for name, tensor in arguments.items() if tensor.requires_grad}
    if adds:
        arguments["residual"] = residual
    if "layout" not in options:
        arguments["normalized_shape"] = x.shape[x.dim() - dims :]
    with recording() as records:
        results = getattr(trinorm, function)(**arguments, eps=eps, **options)
        results = results if adds else (results,)
        upstreams = [upstream(result) for result in results]
        actual = _with_gradients(results, upstreams, leaves)
    assert results[0].is_contiguous()

    sum_dtype = options.get("residual_dtype") or torch.promote_types(
        x.dtype, (x if residual is None else residual).dtype
    )
    dtypes = {"output": options.get("out_dtype") or x.dtype, "sum": sum_dtype}
    dtypes |= {name: tensor.dtype for name, tensor in leaves.items()}
    formula = {"center": center, "dims": dims, "eps": eps, "sum_dtype": sum_dtype}
    formula |= {"weight_offset": options.get("weight_offset", 0.0), "layout": options.get("layout")}

    def expected(norm, dtype):
        wide = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in leaves.items()}
        outputs = unfused(norm, dtype, *(tensors | wide).values(), **formula)[: len(results)]
        return _with_gradients(outputs, upstreams, wide)

    eager, exact = expected(by_torch, torch.float32), expected(by_formula, torch.float64)
    for name, value in actual.items():
        assert_as_accurate(value, eager[name].to(dtypes[name]), exact[name], name=name)
    names = {launch.name for launch, _ in records}
    assert any("forward" in name for name in names), "no forward kernel ran"
    assert not leaves or any("backward" in name for name in names), "no backward kernel ran"
    return names


def _with_gradients(results, upstreams, leaves):
    values = dict(zip(("output", "sum"), (result.detach() for result in results), strict=False))
    pairs = [
        (result, up.to(result.dtype)) for result, up in zip(results, upstreams, strict=True) if result.requires_grad
    ]
    if leaves:
        outputs, grads = zip(*pairs, strict=True)
        values |= dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), grads), strict=True))
    return values
