"""The public function, and the checks of its arguments."""

import math

import torch
from torch import Tensor

from trinorm.ops.arguments import check_device, check_factor, check_float_tensor, check_precision
from trinorm.ops.attention.cases import CASES
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.attention.reference import Options, keep, reference
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    precision: str | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + bias) @ v` over the kept keys, for `q[..., H, Q, D]`, and `k` and `v[..., H, K, D]`.

    Args:
        bias: broadcasts to `[..., H, Q, K]`.
        mask: broadcasts to `[..., 1, 1, K]`. True or nonzero keeps a key. Where none is kept, the result is the mean
            of `v`, and only `v` gets a gradient. Where the bias is -inf at all kept keys, it is the mean over those.
        scale: by default `1 / sqrt(D)`.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `q`'s, where float32 follows PyTorch's TF32 setting. The bias is never rounded.

    The result is contiguous, and has autocast's dtype, else `q`'s.
    """
    return attention(q, k, v, bias, mask, scale, precision, additive_mask=False)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    precision: str | None,
    *,
    additive_mask: bool,
) -> Tensor:
    if bias is None and isinstance(q, Tensor):
        bias = q.new_zeros(())
    return _run((q, k, v, bias, mask), (scale, precision, additive_mask))[0]  # type: ignore[no-any-return]


def _check(
    inputs: Tensors, autocast: torch.dtype | None, scale: float | None, precision: str | None, additive_mask: bool
) -> Options:
    q, k, v, bias, mask = inputs.values()
    check_precision(precision)
    for name in ("q", "k", "v", "bias"):
        check_float_tensor(name, inputs[name])
        check_device(name, inputs[name], q, "q")
    if q.dim() < 3 or not 1 <= q.shape[-1] <= WIDEST_HEAD:
        raise ValueError(f"q has shape {tuple(q.shape)}, expected (..., H, Q, D) with D from 1 to {WIDEST_HEAD}")
    if k.dim() != q.dim() or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]:
        expected = ", ".join(map(str, (*q.shape[:-2], "K", q.shape[-1])))
        raise ValueError(f"k has shape {tuple(k.shape)}, expected ({expected}) to match q")
    if v.shape != k.shape:
        raise ValueError(f"v has shape {tuple(v.shape)}, expected {tuple(k.shape)} to match k")
    for name in () if autocast else "kv":
        if inputs[name].dtype != q.dtype:
            raise TypeError(f"{name} has dtype {inputs[name].dtype}, expected {q.dtype} to match q")
    check_factor("bias", bias, (*q.shape[:-1], k.shape[-2]), q, owner="q")
    check_factor("mask", mask, (*q.shape[:-3], 1, 1, k.shape[-2]), q, owner="q")
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1])
    elif not isinstance(scale, (float, int)):
        raise TypeError(f"scale is a {type(scale).__name__}, expected a float or None")
    dtype = autocast or q.dtype
    return Options(float(scale), additive_mask, choose_arithmetic(dtype, precision), dtype)


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape]:
    shape = inputs["q"].shape
    return {"y": Shape(shape, options.out_dtype), "statistics": Shape((*shape[:-2], 2, shape[-2]), torch.float32)}


_INPUTS = ("q", "k", "v", "bias", "mask")

BIASED_ATTENTION = Operation(
    name="biased_attention",
    inputs=_INPUTS,
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=reference,
    planners="trinorm.ops.attention.plan",
    cases=CASES,
    kept=("statistics",),
    keep=keep,
    saved=lambda options: (*_INPUTS, "y"),
    constants=("mask",),
)
_run = tie(BIASED_ATTENTION)
