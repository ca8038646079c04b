"""A module's parts as the probe saw them, to tell in each call whether their forwards may still be skipped."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import nn

from trinorm.nn.children import has_global_hooks, is_intercepted, unadapted
from trinorm.patch import state
from trinorm.patch.recipe import CHANGED


class _Snapshot(NamedTuple):
    path: str
    parent: str  # its path
    name: str
    cls: type[nn.Module]
    settings: tuple[tuple[str, Any], ...]
    empty_parameters: tuple[str, ...]
    children: int

    @classmethod
    def of(cls, path: str, module: nn.Module) -> "_Snapshot":
        (parent, _, name), settings = path.rpartition("."), tuple(state.settings(module).items())
        empty = state.empty_parameters(module)
        return cls(path, parent, name, state.own_class(module), settings, empty, len(module._modules))


class Outline(NamedTuple):
    parts: tuple[_Snapshot, ...]  # the module itself, and then parents before their children

    @classmethod
    def of(cls, module: nn.Module, children: Container[str] | None = None) -> "Outline":
        """With these children, or all, and what they contain."""
        parts = [
            _Snapshot.of(path, part)
            for path, part in state.descendants(module)
            if children is None or path.partition(".")[0] in children
        ]
        return cls((_Snapshot.of("", module), *parts))

    def untouched_parts(self, module: nn.Module, device: torch.device) -> dict[str, Any] | str:
        """The parts by path, each inside its adapter if it has one. Or else why they must be called."""
        if has_global_hooks():
            return "a hook is set on all modules"
        parts: dict[str, Any] = {}
        families: dict[str, Any] = {}
        # A diffusion layer has thirty parts and is bound by the host, so the usual part costs no call or attribute.
        for path, parent, name, cls, settings, empty_parameters, children in self.parts:
            part = parts[path] = families[parent].get(name) if path else module
            if type(part) is cls or not path:
                held = part.__dict__
                may_be_intercepted = path and (
                    held["_forward_hooks"]
                    or held["_forward_pre_hooks"]
                    or held["_backward_hooks"]
                    or held["_backward_pre_hooks"]
                    or "forward" in held
                )
                if may_be_intercepted and is_intercepted(part, device):
                    return f"its child {path} is hooked or offloaded"
            else:
                layer = None if part is None else unadapted(part)
                if layer is None or state.own_class(layer) is not cls:
                    return f"its child {path} is replaced or wrapped"
                if is_intercepted(part, device) or is_intercepted(layer, device):
                    return f"its child {path} is hooked or offloaded"
                held = layer.__dict__
            for setting, value in settings:
                if setting not in held or held[setting] != value:
                    return CHANGED
            for parameter in empty_parameters:
                if held["_parameters"][parameter] is not None:
                    return CHANGED
            family = families[path] = held["_modules"]
            if len(family) != children:
                return CHANGED
        return parts
