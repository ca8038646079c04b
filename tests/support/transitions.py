"""Inputs for the transition, and its definition as a model would write it."""

import torch
import torch.nn.functional as F

import trinorm
from support.accuracy import assert_as_accurate
from trinorm.runtime.plan.launch import recording


def draw(leading, widths, device, dtype=torch.float32, *, gated=True, biases=True):
    """x and the weights, by name."""
    width, hidden, out = widths
    layers = {"up": (hidden, width), "down": (out, hidden)} | ({"gate": (hidden, width)} if gated else {})
    tensors = {"x": torch.randn(*leading, width), "norm_weight": 1 + 0.3 * torch.randn(width)}
    tensors |= {f"{name}_weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in layers.items()}
    if biases:
        tensors |= {f"{name}_bias": 0.3 * torch.randn(shape[0]) for name, shape in {**layers, "norm": (width,)}.items()}
    return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}


def definition(x, mask=None, *, activation="silu", eps=1e-5, add_input=False, **weights):
    """Eager PyTorch in the dtype of its arguments. It shares no code with the package."""

    def of(layer):
        return weights.get(f"{layer}_weight"), weights.get(f"{layer}_bias")

    z, activate = F.layer_norm(x, x.shape[-1:], *of("norm"), eps), getattr(F, activation)
    up = F.linear(z, *of("up"))
    y = F.linear(activate(F.linear(z, *of("gate"))) * up if "gate_weight" in weights else activate(up), *of("down"))
    if mask is not None:
        y = y * mask[..., None].to(y.dtype)
    return x + y if add_input else y


def ours(x, mask=None, **arguments):
    weights = {name: arguments.pop(name) for name in list(arguments) if name.endswith(("_weight", "_bias"))}
    return trinorm.transition(x, trinorm.TransitionWeights(**weights), mask, **arguments)


def step(function, tensors, dy=None, *, autocast=None, trained=None, **options):
    """The result and, given its gradient, those of the `trained` tensors."""
    trained = () if dy is None else trained or tuple(tensors)
    leaves = {name: tensor.detach().requires_grad_(name in trained) for name, tensor in tensors.items()}
    with torch.autocast(tensors["x"].device.type, autocast, enabled=autocast is not None):
        y = function(**leaves, **options)
    gradients = torch.autograd.grad(y, [leaves[name] for name in trained], dy.to(y.dtype)) if trained else ()
    return {"y": y.detach(), **dict(zip(trained, gradients, strict=True))}


def assert_right(tensors, dy=None, *, kernels=(), autocast=None, arithmetic=None, **options):
    """As accurate as eager PyTorch, and by kernels, among them those named. Returns the results."""
    with recording() as records:
        results = step(ours, tensors, dy, autocast=autocast, **options)
    assert records and {launch.name for launch, _ in records} >= set(kernels)
    eager = step(definition, tensors, dy, autocast=autocast, **options)
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    exact = step(definition, wide, None if dy is None else dy.to(results["y"].dtype), **options)
    for name, result in results.items():
        assert_as_accurate(result, eager[name], exact[name], arithmetic=arithmetic or autocast, name=name)
    return results
