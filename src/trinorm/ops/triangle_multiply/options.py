"""What a call computes, apart from its tensors."""

from typing import NamedTuple

import torch

from trinorm.runtime.arithmetic import operand_dtype


class Options(NamedTuple):
    incoming: bool
    gate_before: bool
    eps: float
    add_input: bool
    arithmetic: str
    out_dtype: torch.dtype
    low_memory: bool

    @property
    def dtype(self) -> torch.dtype:
        """Of the products' operands, and of every buffer between stages."""
        return operand_dtype(self.arithmetic)

    def product_scale(self, length: int) -> float:
        """A power of two near 1/√N that keeps fp16 sums in range. The next norm takes `eps * scale²`."""
        return 0.5 ** (length.bit_length() // 2) if self.arithmetic == "float16" else 1.0
