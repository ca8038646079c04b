"""A module's parts as the probe saw them, to tell in each call whether their forwards may still be skipped."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import nn

from trinorm.nn.children import has_global_hooks, is_intercepted, unadapted
from trinorm.patch import state
from trinorm.patch.recipe import CHANGED


class _Snapshot(NamedTuple):
    cls: type[nn.Module]
    settings: tuple[tuple[str, Any], ...]
    empty_parameters: tuple[str, ...]
    children: int

    @classmethod
    def of(cls, module: nn.Module) -> "_Snapshot":
        settings = tuple(state.settings(module).items())
        return cls(state.own_class(module), settings, state.empty_parameters(module), len(module._modules))

    def still_describes(self, module: nn.Module) -> bool:
        held = module.__dict__
        for name, value in self.settings:
            if name not in held or held[name] != value:
                return False
        for name in self.empty_parameters:
            if module._parameters[name] is not None:
                return False
        return len(module._modules) == self.children


class Outline(NamedTuple):
    own: _Snapshot
    parts: tuple[tuple[str, str, str, _Snapshot], ...]  # the path, the parent's path and the name, parents first

    @classmethod
    def of(cls, module: nn.Module, children: Container[str] | None = None) -> "Outline":
        """With these children, or all, and what they contain."""
        parts = [
            (path, *path.rpartition(".")[::2], _Snapshot.of(part))
            for path, part in state.descendants(module)
            if children is None or path.partition(".")[0] in children
        ]
        return cls(_Snapshot.of(module), tuple(parts))  # type: ignore[arg-type]

    def untouched_parts(self, module: nn.Module, device: torch.device) -> dict[str, Any] | str:
        """The parts by path, each inside its adapter if it has one. Or else why they must be called."""
        if has_global_hooks():
            return "a hook is set on all modules"
        if not self.own.still_describes(module):
            return CHANGED
        parts: dict[str, Any] = {"": module}
        for path, parent, name, snapshot in self.parts:
            part = layer = parts[path] = parts[parent]._modules.get(name)
            if type(part) is not snapshot.cls:
                layer = None if part is None else unadapted(part)
                if layer is None or state.own_class(layer) is not snapshot.cls:
                    return f"its child {path} is replaced or wrapped"
            if is_intercepted(part, device) or (layer is not part and is_intercepted(layer, device)):
                return f"its child {path} is hooked or offloaded"
            if not snapshot.still_describes(layer):
                return CHANGED
        return parts
