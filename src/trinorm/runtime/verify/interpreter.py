"""Triton's interpreter has faults of its own, which depend on its release and NumPy's. A small kernel finds them."""

import functools

import torch
import triton
import triton.language as tl

from trinorm.runtime.signals import raise_if_interruption


@functools.cache
def fault(needs_bfloat16: bool) -> str | None:
    dtype = torch.bfloat16 if needs_bfloat16 else torch.float32
    x, y = torch.eye(16, dtype=dtype), torch.zeros(16, 16, dtype=dtype)
    try:
        _sum_squares[(1,)](x, y, 2)
    except Exception as error:
        raise_if_interruption(error)
        return f"cannot run a loop with this NumPy: {error}"
    return None if torch.equal(y, (2 / 3 * x.float()).to(dtype)) else "rounds and multiplies bfloat16 wrongly"


@triton.jit
def _sum_squares(X, Y, count):  # type: ignore[no-untyped-def]
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(count):
        total = tl.dot(tl.load(X + index), tl.load(X + index), total, input_precision="ieee")
    tl.store(Y + index, total / 3)
