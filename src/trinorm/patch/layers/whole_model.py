"""A whole model's forward. In a prediction, its own operations between the switched modules run in blocks of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from trinorm.patch import state
from trinorm.patch.call import Call, Inputs
from trinorm.patch.deferral import steps
from trinorm.patch.deferral.mode import deferral
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.signature import Signature
from trinorm.runtime.torch.tracing import is_traced, needs_reference

# Larger pairs than these are made again whenever they are needed, which is soon nothing beside the cubic layers.
_MOST_KEPT = 1 << 30


class WholeModel(NamedTuple):
    name: str
    children: tuple[str, ...]  # by which it is known
    largest: Callable[[Any], int]  # about the bytes of its largest tensors, from its first argument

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
        if (
            is_traced()
            or needs_reference()
            or module.training
            or self._is_small(args, kwargs)
            or _has_compiled_part(module)
        ):
            return self.signature.function(module, *args, **kwargs)
        with deferral(0 if state.options_of(module).get("memory") == "low" else _MOST_KEPT):
            return self.signature.function(module, *args, **kwargs)

    def compute(self, call: Call) -> Any:
        raise NotImplementedError("the shortcut serves every call")

    def _is_small(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Then the host sets the pace, and a look at each operation would only slow it."""
        try:
            return self.model.largest([*args, *kwargs.values()][0]) <= steps.BLOCK_BYTES
        except (LookupError, TypeError, ValueError, AttributeError):
            return True  # the model's own code will say what is wrong with its input


def _has_compiled_part(module: nn.Module) -> bool:
    """Outside the switched modules, where the deferral would break its graph at every operation."""
    return any(
        "_orig_mod" in child._modules
        or vars(child).get("_compiled_call_impl") is not None
        or (state.recipe_of(child) is None and _has_compiled_part(child))
        for child in module.children()
    )
