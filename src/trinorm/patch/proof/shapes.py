"""Torch's operations on meta tensors.

Torch's own rules for most of them are written in Python, and take seconds to import its compiler. Here an operation
runs on a miniature instead: CPU tensors in which each size stands for one of the real ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.patch.proof.terms import MOVES, PRODUCTS

_NATIVE = MOVES | {"pad", "unfold"}
_LIKE_THE_FIRST = ("layer_norm", "rms_norm", "clone", "empty_like", "zeros_like", "ones_like")
_WIDENED_BY_CUDA_AUTOCAST = ("layer_norm", "softmax", "sum", "pow", "rsqrt", "norm", "reciprocal")


def tensors_in(value: Any) -> list[Tensor]:
    # Without recursion: this runs under Python's profiler, which makes each call dear.
    found, pending = [], [value]
    for each in pending:
        if type(each) in (tuple, list, dict):
            pending += each.values() if type(each) is dict else each
        elif isinstance(each, Tensor):
            found += [each]
        elif isinstance(each, tuple):
            pending += each
    return found


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """The value, with the function applied to all of this kind that it holds."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(function, member, kind) for member in value])
    return {name: mapped(function, each, kind) for name, each in value.items()} if type(value) is dict else value


def is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory to the innermost."""
    dims = range(tensor.dim())
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True))


def blank(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: Any = "meta") -> Tensor:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return torch.empty_strided(tuple(shape), strides, dtype=dtype, device=device)


def on_meta(name: str, function: Any, args: Any, kwargs: Any, device_type: str) -> Any:
    """Under the autocast of the device that the tensors stand for."""
    tensors = tensors_in([*args, *kwargs.values()])
    if name in ("arange", "tensor") and kwargs.get("device") is not None:
        return function(*args, **{**kwargs, "device": "cpu"}).to("meta")
    if not any(tensor.is_meta for tensor in tensors):
        return function(*args, **kwargs)
    if name == "setitem" and is_mask(args[1]):
        return None
    if name == "repeat_interleave" and not tensors[-1].is_meta:
        # The counts have values, since they set the result's shape.
        args, kwargs = mapped(lambda each: each.to("meta"), (args, {**kwargs, "output_size": int(tensors[-1].sum())}))
    if name == "one_hot":
        return blank((*args[0].shape, *args[1:], *kwargs.values()), range(args[0].dim() + 1), torch.int64)
    if name in ("cat", "concat", "stack"):
        return _joined(name == "stack", *args, **kwargs)
    first, autocasts = tensors[0], torch.is_autocast_enabled(device_type)
    dtype = torch.float32 if autocasts and device_type == "cuda" and name in _WIDENED_BY_CUDA_AUTOCAST else None
    if name in _LIKE_THE_FIRST:
        is_contiguous = name == "layer_norm" or kwargs.get("memory_format") is torch.contiguous_format
        order = range(first.dim()) if is_contiguous else order_of(first)
        return blank(first.shape, order, kwargs.get("dtype") or dtype or first.dtype)
    if name in _NATIVE:
        return function(*args, **kwargs)
    if name in PRODUCTS:
        dtype = torch.get_autocast_dtype(device_type) if autocasts else first.dtype
    if name == "linear" and first.shape[-1] == tensors[1].shape[-1] and tensors[1].dim() == 2:
        return blank((*first.shape[:-1], len(tensors[1])), range(first.dim()), dtype or first.dtype)
    return _by_miniature(function, args, kwargs, tensors, dtype)


def _by_miniature(function: Any, args: Any, kwargs: Any, tensors: list[Tensor], dtype: torch.dtype | None) -> Any:
    sizes = [0, 1, *sorted({size for tensor in tensors for size in tensor.shape} - {0, 1})]
    small = {}
    for tensor in tensors:
        # With a dtype to give the result, fp32 spares the CPU its slow 16-bit products.
        own = torch.float32 if dtype and tensor.is_floating_point() else tensor.dtype
        small[id(tensor)] = blank([sizes.index(size) for size in tensor.shape], order_of(tensor), own, "cpu").zero_()
    originals = {id(small[id(tensor)]): tensor for tensor in tensors}

    def enlarged(result: Tensor) -> Tensor:
        if id(result) in originals:
            return originals[id(result)]
        own = dtype if dtype and result.is_floating_point() else result.dtype
        return blank([sizes[size] for size in result.shape], order_of(result), own)

    args, kwargs = mapped(lambda tensor: small[id(tensor)], (args, kwargs))
    return mapped(enlarged, function(*args, **kwargs))


def _joined(stacks: bool, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    tensors = [tensor.unsqueeze(dim) for tensor in tensors] if stacks else tensors
    shape, dtype = list(tensors[0].shape), tensors[0].dtype
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return blank(shape, range(len(shape)), dtype)
