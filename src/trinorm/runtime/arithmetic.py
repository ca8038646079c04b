"""The arithmetic of products: what a call asks for, and what the process's flags say."""

from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.internals import may_autocast

# By arithmetic. Until a call is planned, that may also be "float32": whatever PyTorch's TF32 setting says then.
OPERAND_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,
    "ieee": torch.float32,
    "float64": torch.float64,
}

# From torch 2.9 on, `allow_tf32` raises once the new spelling has been used, while this one reflects both.
_HAS_NEW_SPELLING = hasattr(torch.backends, "fp32_precision")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def operand_dtype(arithmetic: str) -> torch.dtype:
    return OPERAND_DTYPES.get(arithmetic, torch.float32)


def autocast_dtype(tensor: Any) -> torch.dtype | None:
    """What autocast, if it is on for this tensor's device, would make of it."""
    is_cast = isinstance(tensor, Tensor) and may_autocast() and tensor.dtype != torch.float64
    return autocast_on(tensor) if is_cast else None


def autocast_on(tensor: Tensor) -> torch.dtype | None:
    """Autocast's dtype, if it is on for this tensor's device."""
    device_type = "cuda" if tensor.is_cuda else tensor.device.type
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def choose_arithmetic(dtype: torch.dtype, precision: str | None) -> str:
    """`precision`, else that of the dtype, which is autocast's or the input's."""
    if precision is None or (dtype == torch.float64 and precision in ("ieee", "tf32")):
        return dtype_name(dtype)
    return precision


def tf32_is_allowed(device: torch.device) -> bool:
    matmul = torch.backends.cuda.matmul
    return device.type == "cuda" and bool(matmul.fp32_precision == "tf32" if _HAS_NEW_SPELLING else matmul.allow_tf32)


def cublas_keeps_to(arithmetic: str) -> bool:
    """Whether cuBLAS would sum in fp32 for these 16-bit operands. For fp32 it follows the process, not the call."""
    return arithmetic == "bfloat16" or (
        arithmetic == "float16" and not torch.backends.cuda.matmul.allow_fp16_accumulation
    )


def product_flags() -> tuple[object, object]:
    """The process's flags that a plan with products depends on."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision if _HAS_NEW_SPELLING else matmul.allow_tf32, matmul.allow_fp16_accumulation


def resolved(options: Any, device: torch.device) -> Any:
    """The options with "float32" arithmetic replaced by what it means now."""
    if getattr(options, "arithmetic", None) != "float32":
        return options
    return options._replace(arithmetic="tf32" if tf32_is_allowed(device) else "ieee")
