"""What a module holds that its forward may depend on, and what `patch` keeps on it."""

import types
from collections.abc import Container, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import unadapted

RECIPE, OPTIONS, CALLS, CHECK = OURS = "_trinorm_recipe", "_trinorm_options", "_trinorm_calls", "_trinorm_check"

_DEEPEST = 12  # containers can hold themselves
_WRAPPING = ("forward", "_compiled_call_impl", "_old_forward", "_hf_hook")
_BOOKKEEPING = frozenset({*vars(nn.Module()), *_WRAPPING, *OURS, "_trinorm_path", "_trinorm_chunks"})
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


def recipe_of(module: nn.Module) -> Any:
    return module.__dict__.get(RECIPE)


def options_of(module: nn.Module) -> dict[str, str]:
    return module.__dict__.get(OPTIONS, {})


def calls_of(module: nn.Module) -> dict[tuple[str, str], int]:
    """How many calls of a switched module had each outcome, by reason."""
    return module.__dict__[CALLS]


def own_class(module: nn.Module) -> Any:
    current = type(module)
    return current.__bases__[0] if RECIPE in current.__dict__ else current


def own_method(cls: type, name: str) -> Any:
    """Past a switched class, even one from which FSDP has derived another."""
    for base in cls.__mro__:
        if name in vars(base) and RECIPE not in vars(base):
            return vars(base)[name]
    return None


def is_detour(code: types.CodeType) -> bool:
    """Whether this is a switched method. It has the globals of the module's own, so only its variables tell."""
    return "_trinorm_own" in code.co_freevars


def children(module: nn.Module) -> dict[str, nn.Module]:
    """An adapter counts as the layer that it wraps, since it may come and go after `patch`."""
    return {name: unadapted(child) for name, child in module._modules.items() if child is not None}


def descendants(module: nn.Module, prefix: str = "", without: Container[str] = ()) -> Iterator[tuple[str, nn.Module]]:
    for name, child in children(module).items():
        if prefix + name not in without:
            yield prefix + name, child
            yield from descendants(child, f"{prefix}{name}.", without)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's author stored on it, but for parameters, buffers and children."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def settings(module: nn.Module) -> dict[str, Any]:
    """The attributes that are plain values, such as an epsilon or a direction."""
    return {name: value for name, value in attributes(module).items() if is_plain(value)}


def tensors(module: nn.Module) -> dict[str, Tensor]:
    held = {**module._parameters, **module._buffers, **attributes(module)}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def empty_parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, value in module._parameters.items() if value is None)


def configuration(module: nn.Module) -> Hashable:
    """Equal for two live modules that differ only in their tensors' values and in their children."""
    held = tensors(module)
    return (
        id(own_class(module)),
        empty_parameters(module),
        tuple(
            (name, type(tensor), None if nn.parameter.is_lazy(tensor) else tensor.shape)
            for name, tensor in held.items()
        ),
        tuple((name, _identity(value)) for name, value in attributes(module).items() if name not in held),
    )


def _identity(value: Any, depth: int = 0) -> Any:
    """Containers count by their contents, and so do the plans that each einops layer keeps in one."""
    if is_plain(value):
        return repr(value)
    if depth < _DEEPEST:
        if type(value) in (tuple, list, set, dict):
            members = value.items() if isinstance(value, dict) else value
            return type(value), *(_identity(member, depth + 1) for member in members)
        if depth and type(value).__module__.startswith("einops."):
            return type(value), _identity(getattr(value, "__dict__", None), depth + 1)
    return id(value)


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN)
