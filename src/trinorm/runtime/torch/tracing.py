"""Whether a call may launch kernels directly, or must show itself to a tracer or transform."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_compiling

from trinorm.runtime.internals import dispatch_mode_count, is_transformed, is_transformed_while_compiling

# A tuple, because the compiler of torch 2.7 cannot look a class up in a set.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))
are_plain_types = frozenset(PLAIN_TYPES).issuperset


def is_traced() -> bool:
    """True under the compiler, `make_fx`, fake tensors or any other dispatch mode."""
    return is_compiling() or dispatch_mode_count() > 0


def needs_reference(tensors: Iterable[Any] = ()) -> bool:
    """True where only plain torch operations will do: `torch.func`, forward-mode derivatives, `jit.trace` and ONNX."""
    if is_compiling():
        return is_transformed_while_compiling() or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())
    return is_transformed(tensors)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_dtensor(tensors: Iterable[object]) -> bool:
    for tensor in tensors:
        # Their module loads slowly, and where it was never imported there can be none.
        if type(tensor) not in PLAIN_TYPES and "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor import DTensor

            if isinstance(tensor, DTensor):
                return True
    return False
