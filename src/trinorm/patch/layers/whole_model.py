"""A whole model's forward. In a prediction, its own operations between the switched modules run in blocks of rows."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from trinorm.patch import state
from trinorm.patch.call import Call, Declined, Inputs
from trinorm.patch.deferral.mode import deferral
from trinorm.patch.deferral.steps import BYPASSED
from trinorm.patch.draws import rewinder
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.signature import Signature
from trinorm.runtime.torch.tracing import is_traced, needs_reference

# Blocks cost a few passes more, so they are only for results above so many bytes: by default, and with memory="low".
LARGE = {False: 10**9, True: 256 << 20}
_SHARE = 64  # or above this share of the memory that the process may use

_bypassed: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # models whose code must have every result at once


class WholeModel(NamedTuple):
    name: str
    children: tuple[str, ...]  # by which it is known
    largest: Callable[[Any], tuple[int, torch.device]]  # its largest tensor's bytes and device, by its first argument
    last_readers: tuple[str, ...]  # the parts whose inputs it never reads again

    def recogniser(self) -> Recogniser:
        def candidates(module: Any, judge: Examiner) -> Iterator[WholeModelRecipe]:
            own = state.own_method(type(module), "forward")
            signature = Signature.of("forward", own, lambda self, any_input: None, 1, ())
            outline = judge.outline(module, module._modules)
            yield WholeModelRecipe(signature=signature, outline=outline, sources={}, model=self)

        return Recogniser(lambda module: module._modules.keys() >= {*self.children}, lambda module: False, candidates)


@dataclass(frozen=True, kw_only=True)
class WholeModelRecipe(Recipe):
    """It claims no formula: the model's own forward runs in every call."""

    options = ("memory",)
    covers_children = False
    checked_calls = ()

    model: WholeModel

    @property
    def description(self) -> str:
        return f"{self.model.name}'s own operations, in blocks of rows"

    def claim(self) -> Any:
        return self.model.name

    def samples(self) -> Iterator[Inputs]:
        yield from ()

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(frozenset())

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        is_plain = not (is_traced() or needs_reference() or module.training)
        large = is_plain and self._large(module, [*args, *kwargs.values()])
        if not large or _has_compiled_part(module):
            return self.signature.function(module, *args, **kwargs)
        if module not in _bypassed:
            rewind = rewinder()
            try:
                with deferral(large, [_part(module, path) for path in self.model.last_readers]):
                    return self.signature.function(module, *args, **kwargs)
            except RuntimeError as error:
                if BYPASSED not in str(error):
                    raise
            _bypassed.add(module)
            rewind()
        return Declined(BYPASSED)

    def compute(self, call: Call) -> Any:
        raise NotImplementedError("the shortcut serves every call")

    def _large(self, module: nn.Module, arguments: list[Any]) -> int | None:
        """The bytes above which a result waits. None if none would, since looking at each operation takes time."""
        try:
            largest, device = self.model.largest(arguments[0])
        except (LookupError, TypeError, ValueError, AttributeError):
            return None  # the model's own code will say what is wrong with its input
        large = LARGE[state.options_of(module).get("memory") == "low"]
        if device.type == "cuda":
            capacity = torch.cuda.get_device_properties(device).total_memory
            large = min(large, int(capacity * torch.cuda.get_per_process_memory_fraction(device)) // _SHARE)
        return large if largest > large else None


def _part(module: nn.Module, path: str) -> Any:
    part: Any = module
    for name in path.split("."):
        part = getattr(part, name, None)
    return part


def _has_compiled_part(module: nn.Module) -> bool:
    """Outside the switched modules, where the deferral would break its graph at every operation."""
    return any(
        "_orig_mod" in child._modules
        or vars(child).get("_compiled_call_impl") is not None
        or (state.recipe_of(child) is None and _has_compiled_part(child))
        for child in module.children()
    )
