"""The public norm functions, and the choice between launching directly and showing the call to torch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from trinorm.ops.norm import ops, reference
from trinorm.ops.norm.checks import formula_of, torch_result_dtype
from trinorm.ops.norm.formula import Formula
from trinorm.ops.norm.routes import describe
from trinorm.runtime.backend import Runner, is_interpreting, requested_backend
from trinorm.runtime.plans import PlanCache
from trinorm.runtime.subclasses import has_dtensor
from trinorm.runtime.tracing import PLAIN_TYPES, is_traced, needs_reference

# The arguments of `formula_of` that are no tensors. A plain tuple, because every call makes and hashes one.
Options = tuple[str, Any, float | None, float, torch.dtype | None, torch.dtype | None, bool]

_runners: PlanCache[Runner] = PlanCache()


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, scaled by `weight + weight_offset`.

    The weight and bias may have any floating dtype. The result has `out_dtype`, else the dtype that torch's would have.
    """
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    return _run(input, None, weight, bias, ("layer_norm", shape, eps, weight_offset, out_dtype, None, False))[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, scaled by `weight + weight_offset`. Dtypes are as in `layer_norm`."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    return _run(input, None, weight, None, ("rms_norm", shape, eps, weight_offset, out_dtype, None, False))[0]


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(s), s)` for `s = input + residual`, in one pass. Without a residual, `s` is `input`.

    `s` is rounded to `residual_dtype`, else the promoted dtype, before it is normalized. The output has `out_dtype`,
    else `input`'s, even under autocast. `inplace=True` writes the output over `input` and `s` over `residual`; it is
    refused where a gradient is needed.
    """
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    options = ("add_layer_norm", shape, eps, weight_offset, out_dtype, residual_dtype, inplace)
    results = _run(input, residual, weight, bias, options)
    return results[0], input if results[1] is None else results[1]


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(s), s)` for `s = input + residual`, in one pass. The options are `add_layer_norm`'s."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    options = ("add_rms_norm", shape, eps, weight_offset, out_dtype, residual_dtype, inplace)
    results = _run(input, residual, weight, None, options)
    return results[0], input if results[1] is None else results[1]


def layer_norm_transpose(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    layout: str,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """LayerNorm over the dimension `d` of a layout such as "bnd->bdn", written contiguously in the new order.

    Dtypes are as in `layer_norm`.
    """
    return _run(input, None, weight, bias, ("layer_norm_transpose", layout, eps, 0.0, out_dtype, None, False))[0]


def _run(input: Tensor, residual: Any, weight: Any, bias: Any, options: Options) -> Sequence[Tensor]:
    """The output, and then the sum or None. Small calls are bound by this function, so it checks a call only once."""
    if not (
        type(input) in PLAIN_TYPES
        and type(residual) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and type(bias) in PLAIN_TYPES
        and input is not None
    ):
        formula = formula_of(input, residual, weight, bias, *options)
        return _run_on_subclasses(input, residual, weight, bias, formula, options)
    if input.is_nested:
        return _run_nested(input, weight, bias, options)
    if is_traced() or forward_ad._current_level >= 0:
        formula = formula_of(input, residual, weight, bias, *options)
        run = ops.traced if _may_launch(input) and not needs_reference() else _run_reference
        return run(input, residual, weight, bias, formula, inplace=options[-1])  # type: ignore[return-value]

    training = torch.is_grad_enabled() and (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    try:
        key = (
            options,
            describe(input),
            residual is not None and describe(residual),
            weight is not None and describe(weight),
            bias is not None and describe(bias),
            training,
            _is_any_autocast_enabled() and torch_result_dtype(input, "layer_norm" in options[0]),
            requested_backend(),
        )
        runner = _runners.get(key)
    except (TypeError, RuntimeError):
        # An option that cannot be hashed, or a tensor without strides: the checks can name it.
        formula_of(input, residual, weight, bias, *options)
        raise
    if runner is None:
        formula = formula_of(input, residual, weight, bias, *options)
        runner = ops.eager_runner((input, residual, weight, bias), formula, inplace=options[-1], training=training)
        # A number that comes as a tensor can change without changing its hash.
        if not any(isinstance(option, Tensor) for option in options):
            _runners.keep(key, runner)
    return runner(input, residual, weight, bias)  # type: ignore[no-any-return]


def _run_on_subclasses(input: Tensor, residual: Any, weight: Any, bias: Any, formula: Formula, options: Options) -> Any:
    """A DTensor's local part runs as a plain tensor. Torch's operations let other subclasses keep their meaning."""
    if has_dtensor((input, residual, weight, bias)):
        from trinorm.ops.norm.sharded import norm

        return norm(functools.partial(_run, options=options), input, residual, weight, bias, formula, options[-1])
    return _run_reference(input, residual, weight, bias, formula, options[-1])


def _run_reference(input: Tensor, residual: Any, weight: Any, bias: Any, formula: Formula, inplace: bool) -> Any:
    output, total = reference.norm(input, residual, weight, bias, formula)
    if inplace:
        return input.copy_(output), total if residual is None else residual.copy_(total)
    return output, total


def _run_nested(input: Tensor, weight: Any, bias: Any, options: Options) -> Any:
    """`nn.TransformerEncoder` makes strided nested tensors, which have no shape. Only torch's LayerNorm takes them."""
    function, shape, eps, weight_offset, out_dtype, _, _ = options
    if function != "layer_norm" or eps is None:
        raise TypeError(f"input is a strided nested tensor, expected a dense or jagged one for {function}")
    if weight is not None and weight_offset:
        weight = weight + weight_offset
    output = F.layer_norm(input, (shape,) if isinstance(shape, int) else shape, weight, bias, eps)
    return output if out_dtype is None else output.to(out_dtype), None


def _may_launch(input: Tensor) -> bool:
    """Where no kernel can serve, a compiler does better with the plain operations than with an opaque one."""
    backend = requested_backend()
    if backend == "auto":
        return input.dtype.itemsize <= 4 and (input.is_cuda or is_interpreting())
    return backend != "torch"
