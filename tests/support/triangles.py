"""Inputs for the triangle update, and its definition as a model would write it."""

import re

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import trinorm
from support.accuracy import assert_as_accurate
from trinorm.ops.triangle_multiply.weights import weight_shapes
from trinorm.runtime.plan.launch import recording


def random_weights(width, hidden, *, gate="after", bias=True, dtype=torch.float32, device="cpu"):
    named = {}
    for name, shape in weight_shapes(width, hidden, gate == "before").items():
        values = torch.randn(shape)
        if len(shape) == 2:
            named[name] = values / shape[1] ** 0.5
        elif name.endswith("_weight"):
            named[name] = 1 + 0.3 * values
        elif bias or name.startswith("norm"):
            named[name] = 0.3 * values
    return trinorm.TriangleWeights(**{name: value.to(device, dtype) for name, value in named.items()})


def cast(weights, dtype):
    return tree_map(lambda weight: weight.to(dtype), weights)


def definition(
    x, weights, mask=None, *, direction="outgoing", gate="after", eps=1e-5, add_input=False, update_scale=None
):
    """Eager PyTorch in the dtype of its arguments. It shares no code with the package."""

    def parameters(layer):
        return getattr(weights, f"{layer}_weight"), getattr(weights, f"{layer}_bias")

    z = F.layer_norm(x, x.shape[-1:], *parameters("norm_in"), eps)
    a, b = (F.linear(z, *parameters(f"{s}_gate")).sigmoid() * F.linear(z, *parameters(s)) for s in ("left", "right"))
    if mask is not None:
        a, b = (side * mask[..., None].to(side.dtype) for side in (a, b))
    t = torch.einsum("...ikh,...jkh->...ijh" if direction == "outgoing" else "...kih,...kjh->...ijh", a, b)
    u = F.layer_norm(t, t.shape[-1:], *parameters("norm_out"), eps)
    g = F.linear(z, *parameters("out_gate")).sigmoid()
    y = g * F.linear(u, *parameters("out")) if gate == "after" else F.linear(g * u, *parameters("out"))
    y = y if update_scale is None else y * update_scale.to(y.dtype)
    return x + y if add_input else y


def exact(x, weights, mask=None, **options):
    return definition(x.double(), cast(weights, torch.float64), mask, **options)


def make_case(device, length, width, hidden, *, leading=(), dtype=torch.float32, gate="after", bias=True):
    x = torch.randn(*leading, length, length, width, device=device).to(dtype)
    mask = torch.rand(*leading, length, length, device=device) > 0.2
    return x, random_weights(width, hidden, gate=gate, bias=bias, dtype=dtype, device=device), mask


def run_kernels(*arguments, backend=None, **options):
    """`triangle_multiply`, with proof that kernels ran: those of `backend`, if one is named."""
    with recording() as records:
        y = trinorm.triangle_multiply(*arguments, **options)
    names = {re.sub("_wide|_streamed", "", launch.name) for launch, _ in records}
    if "gated_kernel" in names:
        names |= {"project_kernel", "finish_kernel"}
    suffixes = {"triton": ["kernel"], "hopper": ["hopper_kernel"], None: ["kernel", "hopper_kernel"]}[backend]
    assert any({f"project_{suffix}", f"finish_{suffix}"} <= names for suffix in suffixes), names
    return y


def assert_right(y, x, weights, mask=None, **options):
    assert_as_accurate(y, definition(x, weights, mask, **options), exact(x, weights, mask, **options))


def exact_entries(x, weights, mask, rows, columns, direction="outgoing"):
    """The float64 result at `rows` × `columns` of one large, unbatched x, with the gate after."""
    weights = cast(weights, torch.float64)

    def linear(values, layer):
        return F.linear(values, getattr(weights, f"{layer}_weight"), getattr(weights, f"{layer}_bias"))

    def normalize(values, layer):
        parameters = getattr(weights, f"{layer}_weight"), getattr(weights, f"{layer}_bias")
        return F.layer_norm(values.double(), values.shape[-1:], *parameters)

    def side(name, lines):
        pairs, factor = (x, mask) if direction == "outgoing" else (x.transpose(0, 1), mask.T)
        z = normalize(pairs[lines], "norm_in")
        return linear(z, f"{name}_gate").sigmoid() * linear(z, name) * factor[lines, :, None]

    u = normalize(torch.einsum("ikh,jkh->ijh", side("left", rows), side("right", columns)), "norm_out")
    return linear(normalize(x[rows][:, columns], "norm_in"), "out_gate").sigmoid() * linear(u, "out")
