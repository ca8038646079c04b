"""Gluon changes between releases. On one that we have not run on a card, the Hopper kernels must first prove right."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.spec import Options, Spec
from trinorm.ops.triangle_multiply.trials import TOLERANCES, scratch_weights
from trinorm.ops.triangle_multiply.weights import FlatWeights
from trinorm.runtime.backend import KernelUnavailable, triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import keep_no_plans_while
from trinorm.tuning.tunable import scratch

TRUSTED_TRITON = ("3.6.",)
# Not a multiple of any tile, and long enough that every worker takes more than one.
_LENGTH = 203

# From x, a mask, the weights and the options to the results.
Pass = Callable[[Tensor, Tensor, FlatWeights, Options], Sequence[Tensor | None]]


def is_needed() -> bool:
    return not str(triton_version()).startswith(TRUSTED_TRITON)


def obstacle() -> str | None:
    """A check waits for its result, which graph capture forbids. The first call after the capture makes it."""
    if is_needed() and torch.cuda.is_current_stream_capturing():
        keep_no_plans_while(torch.cuda.is_current_stream_capturing)
        return f"its kernels have not yet checked themselves on Triton {triton_version()}, and cannot during capture"
    return None


def verify(kernels: Pass, definition: Pass, spec: Spec, x_dtype: torch.dtype, facts: DeviceFacts) -> None:
    """Raise `KernelUnavailable` unless both passes agree on scratch tensors."""
    if facts.device.type == "meta":
        return  # kernels are only being compiled
    length = _LENGTH if facts.is_gpu else 3
    x = scratch(1, length, length, spec.width, dtype=x_dtype, device=facts.device, seed=20)
    mask = scratch(1, length, length, dtype=x_dtype, device=facts.device, seed=21) > -1
    weights = scratch_weights(spec, x_dtype, facts.device)
    out_dtype = x_dtype if spec.add_input else spec.dtype
    options = Options(False, spec.gate_before, spec.eps, spec.add_input, spec.arithmetic, out_dtype, False)
    exact = options._replace(arithmetic="ieee", out_dtype=torch.float32)
    for result, expected in zip(kernels(x, mask, weights, options), definition(x, mask, weights, exact), strict=True):
        if result is not None and expected is not None:
            error = float((result.float() - expected.float()).norm() / expected.float().norm())
            if not error <= TOLERANCES["bfloat16"]:
                raise KernelUnavailable(f"on Triton {triton_version()}, its self-check has relative error {error:.1e}")
