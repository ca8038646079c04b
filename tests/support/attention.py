"""Attention as the folding models write it, and random calls to compare with it."""

import contextlib

import torch
import torch.nn.functional as F

import trinorm
from support.accuracy import assert_as_accurate
from trinorm.runtime.plan.launch import recording


def plain_attention(q, k, v, bias, mask=None, scale=None):
    logits = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT + bias.to(q.dtype)
    if mask is not None:
        logits = logits.masked_fill(mask == 0, -torch.inf)
    logits = logits.masked_fill(logits.isneginf().all(-1, keepdim=True), 0)
    return logits.softmax(-1).to(v.dtype) @ v


def plain_triangle(x, weights, mask=None, node="starting", transpose_bias=False, add_input=False, update_scale=None):
    def linear(name, values):
        return F.linear(values, weights[f"{name}_weight"], weights.get(f"{name}_bias"))

    z = F.layer_norm(x, x.shape[-1:], weights["norm_weight"], weights.get("norm_bias"))
    if node == "ending":
        z, mask = z.transpose(-2, -3), None if mask is None else mask.mT
    bias = linear("pair", z).movedim(-1, -3)
    heads = bias.shape[-3]
    q, k, v = (linear(name, z).unflatten(-1, (heads, -1)).transpose(-2, -3) for name in ("query", "key", "value"))
    bias, mask = (bias.mT if transpose_bias else bias).unsqueeze(-4), None if mask is None else mask[..., None, None, :]
    y = linear("out", linear("gate", z).sigmoid() * plain_attention(q, k, v, bias, mask).transpose(-2, -3).flatten(-2))
    y = y.transpose(-2, -3) if node == "ending" else y
    y = y if update_scale is None else y * update_scale.to(y.dtype)
    return x + y if add_input else y


def random_attention(leading, queries, keys, head_size, device, dtype=torch.float32, bias_shape=None):
    """`leading` ends with the heads. By default all the other dimensions share the bias."""
    shapes = [(*leading, length, head_size) for length in (queries, keys, keys)]
    shapes.append((leading[-1], queries, keys) if bias_shape is None else bias_shape)
    return {
        name: torch.randn(shape, device=device).to(dtype)
        for name, shape in zip(("q", "k", "v", "bias"), shapes, strict=True)
    }


def random_weights(width, heads, head_size, device, dtype=torch.float32, biases=False):
    hidden = heads * head_size
    shapes = dict.fromkeys(("query", "key", "value", "gate"), (hidden, width)) | {
        "pair": (heads, width),
        "out": (width, hidden),
    }
    weights = {f"{name}_weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    weights |= {f"{name}_bias": torch.randn(shape[0]) / 4 for name, shape in shapes.items() if biases}
    weights |= {"norm_weight": 1 + torch.randn(width) / 4, "norm_bias": torch.randn(width) / 4}
    return {name: weight.to(device, dtype) for name, weight in weights.items()}


def fused_triangle(x, weights, mask=None, **options):
    return trinorm.triangle_attention(x, trinorm.TriangleAttentionWeights(**weights), mask, **options)


@contextlib.contextmanager
def on_kernels():
    """Fails unless an attention kernel ran. Yields the records of the launches."""
    with recording() as records:
        yield records
    assert any(launch.name in ("attention_kernel", "attention_hopper_kernel") for launch, _ in records)


def with_gradients(function, tensors, dtype=None, upstream=None):
    """The result "y" and each tensor's gradient, for an upstream gradient that depends only on the shape."""
    leaves = {name: tensor.detach().to(dtype or tensor.dtype).requires_grad_() for name, tensor in tensors.items()}
    y = function(**leaves)
    if upstream is None:
        upstream = torch.randn(y.shape, device=y.device, generator=torch.Generator(y.device).manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(y, list(leaves.values()), upstream.to(y.dtype))
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_like_plain(fused, plain, tensors, arithmetic=None):
    with on_kernels():
        ours = with_gradients(fused, tensors)
    eager, exact = with_gradients(plain, tensors), with_gradients(plain, tensors, torch.float64)
    largest = max(values.abs().max() for values in exact.values())
    for name, values in ours.items():
        if exact[name].abs().max() > 1e-9 * largest:
            # In fp32, eager's own error ranges from none to four ulps. And tensor cores truncate, so each product in
            # a chain shrinks a result by about one.
            ulps = 16 if ours["y"].dtype == torch.float32 else 1
            assert_as_accurate(values, eager[name], exact[name], arithmetic=arithmetic, name=name, ulps=ulps)
        else:
            # A bias that shifts all of a softmax's logits has no gradient but rounding.
            assert values.abs().max() <= 16 * torch.finfo(arithmetic or ours["y"].dtype).eps * largest, name


def check_attention(tensors, mask=None, scale=None):
    assert_like_plain(
        lambda **given: trinorm.biased_attention(**given, mask=mask, scale=scale),
        lambda **given: plain_attention(**given, mask=mask, scale=scale),
        tensors,
        tensors["q"].dtype,
    )


def check_triangle(x, weights, mask=None, memory=None, **options):
    assert_like_plain(
        lambda x, **given: fused_triangle(x, given, mask, memory=memory, **options),
        lambda x, **given: plain_triangle(x, given, mask, **options),
        {"x": x, **weights},
    )
