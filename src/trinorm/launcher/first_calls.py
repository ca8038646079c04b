"""Notices the first call of each module of a process."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

# `Module.__call__` runs this in place of the forward pass and its hooks. It is None on the class, and is never copied
# or pickled. A global hook is the public way, but a fused layer must fall back under one, to show it each child's call.
_DETOUR = "_compiled_call_impl"


def before_first_call(notice: Callable[[nn.Module], None]) -> None:
    """Have `notice` see each call of a module, until the module is settled."""

    def detour(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if not is_compiling():
            notice(module)
        return module._call_impl(*arguments, **keywords)

    setattr(nn.Module, _DETOUR, detour)


def settle(module: nn.Module) -> None:
    """From now on its calls cost what they do without the launcher."""
    vars(module).setdefault(_DETOUR, None)


def is_settled(module: nn.Module) -> bool:
    return _DETOUR in vars(module)
