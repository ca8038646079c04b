"""Whether a call may launch kernels directly, or must show itself to a tracer or transform."""

import torch
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack

# A tuple, because the compiler of torch 2.7 cannot look a class up in a set.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))
are_plain_types = frozenset(PLAIN_TYPES).issuperset


def is_traced() -> bool:
    """True under the compiler, `make_fx`, fake tensors or any other dispatch mode, functorch and `jit.trace`."""
    return (
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _get_tracing_state() is not None
    )


def needs_reference() -> bool:
    """True where only plain torch operations will do: functorch, forward-mode derivatives and `jit.trace`."""
    if torch.compiler.is_compiling():
        return _are_functorch_transforms_active()
    return (
        _are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _get_tracing_state() is not None
    )
