"""A module's parts as `patch` found them, to tell in each call whether their forwards may still be skipped."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from trinorm.nn.children import has_global_hooks, is_intercepted, unadapted
from trinorm.patch import state
from trinorm.patch.call import CHANGED, Declined

# By a method's module and qualified name: from that method, the function that a proof runs in its place.
StandIns = Mapping[str, Callable[[Any], Any]]


class _Part(NamedTuple):
    path: str
    parent: str  # its path
    name: str
    cls: type[nn.Module]
    is_switched: bool  # it must stay so
    empty_parameters: tuple[str, ...]
    children: int


class Outline(NamedTuple):
    empty_parameters: tuple[str, ...]
    children: int
    parts: tuple[_Part, ...]  # parents before their children
    stand_ins: StandIns

    @classmethod
    def of(
        cls, module: nn.Module, stand_ins: StandIns, called: Container[str] = (), switched: Container[str] = ()
    ) -> "Outline":
        """Without the parts that trinorm's code calls too, which may be and do anything."""
        parts = []
        for path, part in state.descendants(module, without=called):
            (parent, _, name), empty = path.rpartition("."), state.empty_parameters(part)
            parts.append(_Part(path, parent, name, state.own_class(part), path in switched, empty, len(part._modules)))
        return cls(state.empty_parameters(module), len(module._modules), tuple(parts), stand_ins)

    def untouched_parts(
        self, module: nn.Module, device: torch.device
    ) -> tuple[dict[str, Any], dict[str, Any]] | Declined:
        """By path, each part's `__dict__`, and the adapters that wrap some. Or else why the parts must be called."""
        held = module.__dict__
        for parameter in self.empty_parameters:
            if held["_parameters"].get(parameter) is not None:
                return CHANGED
        if len(held["_modules"]) != self.children:
            return CHANGED
        parts: dict[str, Any] = {"": held}
        adapters: dict[str, Any] = {}
        if self.parts and has_global_hooks():
            return Declined("a hook is set on all modules", needs_children=True)
        # A diffusion layer has thirty parts and is bound by the host, so the usual part costs no call or attribute.
        for path, parent, name, cls, is_switched, empty_parameters, children in self.parts:
            part = parts[parent]["_modules"].get(name)
            if type(part) is cls or (is_switched and part is not None and state.own_class(part) is cls):
                held = part.__dict__
                may_be_intercepted = (
                    held["_forward_hooks"]
                    or held["_forward_pre_hooks"]
                    or held["_backward_hooks"]
                    or held["_backward_pre_hooks"]
                    or "forward" in held
                )
                if may_be_intercepted and is_intercepted(part, device):
                    return Declined(f"its child {path} is hooked or offloaded", needs_children=True)
            else:
                layer = None if part is None else unadapted(part)
                if layer is None or state.own_class(layer) is not cls:
                    return Declined(f"its child {path} is replaced or wrapped", needs_children=True)
                if is_intercepted(part, device) or is_intercepted(layer, device):
                    return Declined(f"its child {path} is hooked or offloaded", needs_children=True)
                held = layer.__dict__
                if layer is not part:
                    adapters[path] = part
            if is_switched and state.RECIPE not in held:
                return Declined(f"its child {path} is no longer switched")
            for parameter in empty_parameters:
                if held["_parameters"].get(parameter) is not None:
                    return Declined(f"its child {path} has a new {parameter}", needs_children=True)
            if len(held["_modules"]) != children:
                return Declined(f"its child {path} has other children", needs_children=True)
            parts[path] = held
        return parts, adapters
