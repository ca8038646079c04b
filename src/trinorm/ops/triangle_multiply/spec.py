"""What a call computes, apart from its sizes."""

from typing import NamedTuple

import torch

# Channel-first buffers pad both lengths to this. Unpadded, N = 1001 costs cuBLAS six times as much.
LENGTH_MULTIPLE = 16
# Packed weights pad both widths to this, so that kernels read them without masks.
WIDTH_MULTIPLE = 64
# Up to this width the last stage computes the output gate from x. Above it, the first stage stores the gate.
WIDEST_RECOMPUTED_GATE = 128

OPERAND_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,
    "ieee": torch.float32,
    "float64": torch.float64,
}


class Options(NamedTuple):
    """A call's checked options. All are plain values, so that they pass through a custom operator."""

    incoming: bool
    gate_before: bool
    eps: float
    add_input: bool
    arithmetic: str  # a key of OPERAND_DTYPES, or "float32" for whatever PyTorch's TF32 setting says at run time
    out_dtype: torch.dtype
    low_memory: bool


class Spec(NamedTuple):
    """All that the stages need to know besides their tensors."""

    width: int
    hidden: int
    gate_before: bool
    eps: float
    add_input: bool
    arithmetic: str  # a key of OPERAND_DTYPES
    has_bias: bool  # whether any linear map has one

    @property
    def dtype(self) -> torch.dtype:
        """Of the products' operands, and of every intermediate buffer."""
        return OPERAND_DTYPES[self.arithmetic]

    @property
    def gate_width(self) -> int:
        return self.hidden if self.gate_before else self.width

    @property
    def stores_gate(self) -> bool:
        return self.width > WIDEST_RECOMPUTED_GATE

    def product_scale(self, length: int) -> float:
        """A power of two near 1/√N that keeps fp16 sums in range. The next norm takes `eps * scale²`."""
        return 0.5 ** (length.bit_length() // 2) if self.arithmetic == "float16" else 1.0


def tf32_is_allowed(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, `allow_tf32` raises once the new spelling has been used, while this one reflects both.
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else bool(matmul.allow_tf32)


def resolve_arithmetic(arithmetic: str, device: torch.device) -> str:
    if arithmetic != "float32":
        return arithmetic
    return "tf32" if tf32_is_allowed(device) else "ieee"
