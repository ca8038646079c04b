"""The calls that torch's own kernels finish sooner, since a launch from Python takes longer than one from C++."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from trinorm.runtime.backend import backend_setting, invariance_setting, is_batch_invariant, requested_backend
from trinorm.runtime.internals import may_autocast
from trinorm.runtime.torch.tracing import PLAIN_TYPES

# Before that release, torch's RMSNorm was several kernels.
HAS_RMS_KERNEL = torch.__version__ >= "2.9"
# Where torch refuses a call, trinorm's own path serves it, or names the argument that is wrong.
REFUSALS = (RuntimeError, TypeError, ValueError)
TOO_SMALL = "torch's own kernel finishes so small a call sooner"

_is_on_gpu = operator.attrgetter("is_cuda")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Torch's kernels spend as long on starting a row as on this many of its elements.
_ROW_COST = 256
# In elements. Near these, torch's kernels took as long on an H100 as trinorm's whole call: 27 and 250 µs.
_MOST_WORK, _MOST_WORK_WITH_GRADIENTS = 1 << 24, 3 << 24


def is_small(x: Any, weight: Any, width: int) -> bool:
    """Whether torch's kernel is the faster one for this input, and may serve. Not for use under the compiler."""
    if type(x) is not Tensor or not _is_on_gpu(x):
        return False
    work = x.numel() * (width + _ROW_COST) // (width or 1)
    if work >= _MOST_WORK:
        is_trained = is_grad_enabled() and (x.requires_grad or getattr(weight, "requires_grad", False))
        if not is_trained or work >= _MOST_WORK_WITH_GRADIENTS:
            return False
    # Reading the two variables in full would make the smallest calls slower than torch's.
    is_unset = backend_setting() is None and invariance_setting() is None
    return is_unset or (requested_backend() == "auto" and not is_batch_invariant())


def suits_torch(x: Any, shape: Any, weight: Any, bias: Any, out_dtype: Any, center: bool) -> bool:
    """Whether the call is small, and one kernel of torch's computes it as it is. May raise one of the `REFUSALS`."""
    if is_compiling() or not (center or HAS_RMS_KERNEL) or type(x) is not Tensor:
        return False
    if not is_small(x, weight, math.prod(shape)) or not x.is_contiguous():
        return False
    dtype, is_autocast = x.dtype, may_autocast() and torch.is_autocast_enabled("cuda")
    # Autocast gives torch's LayerNorm everything in fp32.
    is_widened = center and is_autocast
    for vector in (weight, bias):
        if vector is not None and (
            type(vector) not in PLAIN_TYPES
            or vector.dim() != 1
            or not (vector.dtype is dtype or (is_widened and vector.dtype in _DTYPES))
        ):
            return False
    if out_dtype is None or dtype not in _DTYPES:
        return dtype in _DTYPES
    if is_widened or dtype is torch.float32:
        return out_dtype is torch.float32
    return out_dtype is dtype and not is_autocast
