"""Inputs for the two operations on an alignment, and their definitions as models write them."""

import torch
import torch.nn.functional as F

import trinorm
from support.accuracy import assert_as_accurate
from trinorm.runtime.plan.launch import recording


def draw(inputs, layers, device, dtype=torch.float32, biases=True):
    """By name, from the shapes of the inputs and of the layers' weights."""
    tensors = {name: torch.randn(shape) for name, shape in inputs.items()}
    for name, shape in layers.items():
        weight = torch.randn(shape)
        tensors[f"{name}_weight"] = weight / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.3 * weight
        tensors |= {f"{name}_bias": 0.3 * torch.randn(shape[0])} if biases else {}
    return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}


def draw_outer(shape, widths, device, *others, residual=False, **options):
    (width, hidden, out), pairs = widths, (*shape[:-2], shape[-1], shape[-1])
    layers = {"norm": (width,), "left": (hidden, width), "right": (hidden, width), "out": (out, hidden**2)}
    inputs = {"m": (*shape, width)} | ({"residual": (*pairs, out)} if residual else {})
    return draw(inputs, layers, device, *others, **options)


def draw_average(shape, sizes, device, *others, **options):
    (width, pair, heads, hidden), pairs = sizes, (*shape[:-2], shape[-1], shape[-1])
    layers = {"norm": (width,), "value": (hidden, width), "gate": (hidden, width), "out": (width, hidden)}
    layers |= {"pair_norm": (pair,), "pair": (heads, pair)}
    return draw({"m": (*shape, width), "z": (*pairs, pair)}, layers, device, *others, **options)


def _apply(weights, layer, x, eps=None):
    pair = weights[f"{layer}_weight"], weights.get(f"{layer}_bias")
    return F.linear(x, *pair) if eps is None else F.layer_norm(x, x.shape[-1:], *pair, eps)


def plain_outer(m, mask=None, *, eps=1e-5, count_offset=0.0, min_count=1.0, divide_bias=False, residual=None, **rest):
    """Eager PyTorch in the dtype of its arguments. It shares no code with the package."""
    mask = (m.new_ones(()) if mask is None else mask.to(m)).expand(m.shape[:-1]).unsqueeze(-1)
    left, right = (_apply(rest, side, _apply(rest, "norm", m, eps)) * mask for side in ("left", "right"))
    outer = torch.einsum("...sic,...sjd->...ijcd", left, right).flatten(-2)
    count = ((mask.unsqueeze(-2) * mask.unsqueeze(-3)).sum(-4) + count_offset).clamp(min=min_count)
    y = (_apply(rest, "out", outer) / count).to(outer.dtype) if divide_bias else _apply(rest, "out", outer / count)
    return y if residual is None else residual + y


def plain_average(m, z, mask=None, *, eps=1e-5, mask_penalty=None, add_input=False, update_scale=None, **rest):
    n, logits = _apply(rest, "norm", m, eps), _apply(rest, "pair", _apply(rest, "pair_norm", z, eps)).movedim(-1, -3)
    if mask is not None:
        mask = mask.unsqueeze(-3)
        logits = logits.masked_fill(~mask, -6e4) if mask_penalty is None else logits + (mask - 1) * mask_penalty
    values = _apply(rest, "value", n).unflatten(-1, (logits.shape[-3], -1))
    mixed = torch.einsum("...hij,...sjhd->...sihd", logits.softmax(-1).to(values.dtype), values).flatten(-2)
    y = _apply(rest, "out", _apply(rest, "gate", n).sigmoid() * mixed)
    y = y if update_scale is None else y * update_scale.to(y.dtype)
    return m + y if add_input else y


def _weights(arguments):
    names = [name for name in arguments if name.endswith(("_weight", "_bias")) and name != "divide_bias"]
    return {name: arguments.pop(name) for name in names}


def fused_outer(m, mask=None, **arguments):
    return trinorm.outer_product_mean(m, trinorm.OuterProductMeanWeights(**_weights(arguments)), mask, **arguments)


def fused_average(m, z, mask=None, **arguments):
    weights = trinorm.PairWeightedAverageWeights(**_weights(arguments))
    return trinorm.pair_weighted_average(m, z, weights, mask, **arguments)


def step(function, tensors, trained, autocast=None, **options):
    """The result, and the gradients of the `trained` tensors."""
    leaves = {name: tensor.detach().requires_grad_(name in trained) for name, tensor in tensors.items()}
    with torch.autocast(tensors["m"].device.type, autocast, enabled=autocast is not None):
        y = function(**leaves, **options)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    gradients = torch.autograd.grad(y, [leaves[name] for name in trained], dy) if trained else ()
    return {"y": y.detach(), **dict(zip(trained, gradients, strict=True))}


def assert_right(tensors, trained=None, autocast=None, **options):
    """As accurate as eager PyTorch, and by kernels. Returns their names, once for each launch."""
    fused, plain = (fused_average, plain_average) if "z" in tensors else (fused_outer, plain_outer)
    # A bias before a softmax has a gradient of nothing but rounding.
    trained = [name for name in tensors if name not in ("pair_bias", "pair_norm_bias")] if trained is None else trained
    with recording() as records:
        results = step(fused, tensors, trained, autocast, **options)
    eager = step(plain, tensors, trained, autocast, **options)
    exact = step(plain, {name: tensor.double() for name, tensor in tensors.items()}, trained, **options)
    for name, result in results.items():
        assert_as_accurate(result, eager[name], exact[name], arithmetic=autocast, name=name)
    assert records
    return [launch.name for launch, _ in records]
