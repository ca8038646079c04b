"""What a module holds that its forward may depend on."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import is_intercepted
from trinorm.patch.switch import RECIPE, own_class

_BOOKKEEPING = frozenset({*vars(nn.Module()), RECIPE, "_compiled_call_impl"})


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's author stored on it, but for parameters, buffers and children."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def settings(module: nn.Module) -> dict[str, Any]:
    """The attributes that are plain values, such as an epsilon or a direction."""
    # Models change their chunk sizes from one input to the next, and no result depends on them.
    return {name: value for name, value in attributes(module).items() if _is_plain(value) and "chunk" not in name}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    held = {**module._parameters, **module._buffers, **attributes(module)}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def empty_parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, value in module._parameters.items() if value is None)


def configuration(module: nn.Module) -> Hashable:
    """Equal for two live modules that differ only in their tensors' values, so that one probe serves both."""
    held = tensors(module)
    return (
        own_class(module),
        is_intercepted(module),
        empty_parameters(module),
        tuple(
            (name, type(tensor), None if nn.parameter.is_lazy(tensor) else tensor.shape)
            for name, tensor in held.items()
        ),
        tuple(
            (name, repr(value) if _is_plain(value) else id(value))
            for name, value in attributes(module).items()
            if name not in held
        ),
        tuple((name, configuration(child)) for name, child in module.named_children()),
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype)
