"""Tries the recognisers on a module."""

import warnings
from collections.abc import Hashable

import torch
from torch import nn

from trinorm.nn.children import wraps_own_forward
from trinorm.patch import state
from trinorm.patch.probe import Probe, Unfit
from trinorm.patch.recipe import Recipe, Recogniser
from trinorm.patch.recognisers import RECOGNISERS
from trinorm.runtime.internals import without_dispatch_modes


def is_expected(module: nn.Module) -> bool:
    """Whether the report owes its reader a line about this module."""
    return not isinstance(module, torch.jit.ScriptModule) and any(each.is_expected(module) for each in RECOGNISERS)


class Judge:
    """Probes each class and configuration once. The modules must outlive it."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Recipe | str] = {}

    def verdict(self, module: nn.Module) -> Recipe | str | None:
        """The module's recipe, or why it has none. None if it resembles nothing."""
        if isinstance(module, torch.jit.ScriptModule):
            return None
        # The expected one goes first, and its reason is the one that is reported.
        recognisers = [each for each in RECOGNISERS if each.is_expected(module)]
        recognisers += [each for each in RECOGNISERS if each not in recognisers and each.is_shaped_like(module)]
        if not recognisers:
            return None
        if str(getattr(type(module).forward, "__module__", None)).startswith("trinorm."):
            return "it already runs on trinorm's kernels"
        if "forward" in vars(module) and not wraps_own_forward(module):
            # Such a wrapper calls whichever forward the module had when it was set.
            return state.recipe_of(module) or "another library has replaced its forward"
        configuration = state.configuration(module)
        if configuration not in self._verdicts:
            self._verdicts[configuration] = self._first_fit(module, recognisers)
        return self._verdicts[configuration]

    def _first_fit(self, module: nn.Module, recognisers: list[Recogniser]) -> Recipe | str:
        reasons = []
        for recogniser in recognisers:
            try:
                return self._examine(module, recogniser)
            except Unfit as unfit:
                reasons.append(str(unfit))
        return reasons[0]

    def _examine(self, module: nn.Module, recogniser: Recogniser) -> Recipe:
        device = next((tensor.device for tensor in module.parameters() if tensor.is_cuda), torch.device("cpu"))
        try:
            return self._examine_on(device, module, recogniser)
        except Unfit as unfit:
            # Protenix's LayerNorm runs only on a GPU, and its model may not have moved there yet.
            if device.type == "cuda" or "cuda" not in str(unfit.__cause__).lower() or not torch.cuda.is_available():
                raise
        return self._examine_on(torch.device("cuda", torch.cuda.current_device()), module, recogniser)

    def _examine_on(self, device: torch.device, module: nn.Module, recogniser: Recogniser) -> Recipe:
        """Whatever modes the caller is in, and leaving no trace."""
        with (
            without_dispatch_modes(),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            device,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return recogniser.recognise(module, Probe(device, self.verdict))
