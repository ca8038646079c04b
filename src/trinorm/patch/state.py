"""What a module holds that its forward may depend on, and what `patch` keeps on it."""

import copy
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import unadapted

RECIPE, OPTIONS, CALLS = "_trinorm_recipe", "_trinorm_options", "_trinorm_calls"
FUSED = ""  # the outcome of a call that had no reason to fall back

_DEEPEST = 12  # containers can hold themselves
_WRAPPING = ("forward", "_compiled_call_impl", "_old_forward", "_hf_hook")
_BOOKKEEPING = frozenset({*vars(nn.Module()), *_WRAPPING, RECIPE, OPTIONS, CALLS})


def recipe_of(module: nn.Module) -> Any:
    return module.__dict__.get(RECIPE)


def options_of(module: nn.Module) -> dict[str, str]:
    return module.__dict__.get(OPTIONS, {})


def calls_of(module: nn.Module) -> dict[str, int]:
    """How often a switched module ran fused, and how often each reason made it fall back."""
    return module.__dict__[CALLS]


def own_class(module: nn.Module) -> Any:
    current = type(module)
    return current.__bases__[0] if RECIPE in current.__dict__ else current


def children(module: nn.Module) -> dict[str, nn.Module]:
    """An adapter counts as the layer that it wraps, since it may come and go after `patch`."""
    return {name: unadapted(child) for name, child in module._modules.items() if child is not None}


def descendants(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in children(module).items():
        yield prefix + name, child
        yield from descendants(child, f"{prefix}{name}.")


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's author stored on it, but for parameters, buffers and children."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def settings(module: nn.Module) -> dict[str, Any]:
    """The attributes that are plain values, such as an epsilon or a direction."""
    # Models change their chunk sizes and checkpointing from one input to the next, and no result depends on them.
    return {
        name: copy.copy(value)
        for name, value in attributes(module).items()
        if _is_plain(value) and "chunk" not in name and "checkpointing" not in name
    }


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
        empty_parameters(module),
        tuple(
            (name, type(tensor), None if nn.parameter.is_lazy(tensor) else tensor.shape)
            for name, tensor in held.items()
        ),
        tuple((name, _identity(value)) for name, value in attributes(module).items() if name not in held),
        tuple((name, configuration(child)) for name, child in children(module).items()),
    )


def _identity(value: Any, depth: int = 0) -> Any:
    """Containers count by their contents, and so do the plans that each einops layer keeps in one."""
    if _is_plain(value):
        return repr(value)
    if depth < _DEEPEST:
        if type(value) in (tuple, list, set, dict):
            members = value.items() if isinstance(value, dict) else value
            return type(value), *(_identity(member, depth + 1) for member in members)
        if depth and type(value).__module__.startswith("einops."):
            return type(value), _identity(getattr(value, "__dict__", None), depth + 1)
    return id(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype)
