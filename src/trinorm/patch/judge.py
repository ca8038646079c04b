"""Tries the recognisers on a module."""

import warnings
from collections.abc import Container, Hashable
from typing import Any

import torch
from torch import nn

from trinorm.nn.children import wraps_own_forward
from trinorm.patch import state
from trinorm.patch.call import Declined
from trinorm.patch.layers import LAYERS
from trinorm.patch.models import MODELS
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.outline import Outline
from trinorm.patch.proof.prove import prove
from trinorm.patch.proof.twin import standing_in
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Recipe, Recogniser
from trinorm.patch.signature import Signature
from trinorm.runtime.internals import on_fresh_thread
from trinorm.runtime.torch.tracing import PLAIN_TYPES


class Judge:
    """Proves each class and configuration once. The modules must outlive it."""

    def __init__(self) -> None:
        self._recognisers = [*(each for model in MODELS for each in model.recognisers), *LAYERS]
        self._kernels = [flag for model in MODELS for flag in model.kernel_flags]
        self._stand_ins = {name: make for model in MODELS for name, make in model.stand_ins.items()}
        self._heavy = tuple(name for model in MODELS for name in model.heavy_layers)
        self._configurations: dict[nn.Module, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._verdicts: dict[int, Recipe | str | None] = {}
        self._expected: dict[int, bool] = {}

    def is_expected(self, module: nn.Module) -> bool:
        """Whether the report owes its reader a line about this module."""
        if (number := self._configuration(module)) not in self._expected:
            is_heavy = type(module).__name__.endswith(self._heavy)
            self._expected[number] = is_heavy or any(each.is_expected(module) for each in self._recognisers)
        return self._expected[number]

    def verdict(self, module: nn.Module) -> Recipe | str | None:
        """The module's recipe, or why it has none. None if it resembles nothing."""
        if "forward" in vars(module) and not wraps_own_forward(module):
            # Such a wrapper calls whichever forward the module had when it was set.
            return state.recipe_of(module) or "another library has replaced its forward"
        if (number := self._configuration(module)) not in self._verdicts:
            self._verdicts[number] = self._first_fit(module)
        return self._verdicts[number]

    def signature(self, module: nn.Module, inputs: int, method: str = "forward") -> Signature:
        """Of this method of the module, with at most this many leading tensors."""
        function = state.own_method(type(module), method)
        return Signature.of(method, function, standing_in(function, self._stand_ins), inputs, self._kernels)

    def outline(self, module: nn.Module, called: Container[str] = (), switched: Container[str] = ()) -> Outline:
        for path, part in (("", module), *state.descendants(module, without=called)):
            for name, tensor in state.tensors(part).items():
                # FSDP2 holds DTensors between calls, and plain tensors during them.
                if type(tensor) not in PLAIN_TYPES and type(tensor).__name__ != "DTensor":
                    owner = f"its child {path}'s" if path else "its"
                    raise Unfit(f"{owner} {name} is a {type(tensor).__name__}, not a plain tensor")
        return Outline.of(module, self._stand_ins, called, switched)

    def _configuration(self, module: nn.Module) -> int:
        """Equal for two modules that differ only in their tensors' values."""
        if module not in self._configurations:
            children = tuple([(name, self._configuration(child)) for name, child in state.children(module).items()])
            described = (state.configuration(module), children)
            self._configurations[module] = self._numbers.setdefault(described, len(self._numbers))
        return self._configurations[module]

    def _first_fit(self, module: nn.Module) -> Recipe | str | None:
        # The expected one goes first, and its reason is the one that is reported.
        recognisers = [each for each in self._recognisers if each.is_expected(module)]
        if not recognisers and self.is_expected(module):
            return "trinorm has no kernel for it"
        recognisers += [each for each in self._recognisers if each not in recognisers and each.is_shaped_like(module)]
        if not recognisers:
            return None
        if str(getattr(state.own_method(type(module), "forward"), "__module__", None)).startswith("trinorm."):
            return "it already runs on trinorm's kernels"
        # A fresh thread has none of the caller's modes, hooks, profiler or signal handlers.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return on_fresh_thread(lambda: self._examine(module, recognisers), torch.device("cpu"))

    def _examine(self, module: nn.Module, recognisers: list[Recogniser]) -> Recipe | str:
        reasons = []
        for recogniser in recognisers:
            try:
                for recipe in recogniser.candidates(module, self):
                    declined = _sample_declined(recipe, module)
                    if declined is None:
                        return recipe
                    reasons.append(declined.reason)
            except Unfit as unfit:
                reasons.append(str(unfit))
        return reasons[0] if reasons else "it is no known model's layer, so its modules are switched singly"


def _sample_declined(recipe: Recipe, module: Any) -> Declined | None:
    for sample in recipe.samples():
        guards, verdict = prove(recipe, module, Form.sample(recipe.signature, sample), lambda is_large: True)
        if isinstance(verdict, Declined):
            return verdict
        for (path, name), value in zip(guards.attributes, guards.attribute_values, strict=True):
            # Models change their chunk sizes from one input to the next, and no result depends on them.
            if state.is_plain(value) and name != "training" and "chunk" not in name:
                recipe.settings[path, name] = value
    return None
