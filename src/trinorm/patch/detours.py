"""The function that takes the place of a switched module's method.

It gets the globals of the module's own, so it uses no global name, and closes over all that it needs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trinorm.ops.norm import small_calls
from trinorm.patch import state
from trinorm.patch.summary import RAN_ON_TORCH

_TORCHS_NORMS = {nn.LayerNorm.forward: (True, F.layer_norm), nn.RMSNorm.forward: (False, F.rms_norm)}


def detour(own: type, original: Any, switched: Callable[..., Any]) -> Callable[..., Any]:
    if original in _TORCHS_NORMS:
        return _with_shortcut(own, original, switched)
    _trinorm_own = switched

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _trinorm_own(self, *args, **kwargs)

    return method


def _with_shortcut(_trinorm_own: Any, original: Any, switched: Callable[..., Any]) -> Callable[..., Any]:
    """The shortest way from `nn.LayerNorm` or `nn.RMSNorm` to torch's kernel, for the calls that it serves.

    Such a call takes about 12 µs, so each frame and look-up on the way shows in a model's time.
    """
    (centers, function), is_small, is_compiling = (
        _TORCHS_NORMS[original],
        small_calls.is_small,
        torch.compiler.is_dynamo_compiling,
    )
    functions, name = vars(F), function.__name__
    kernel: Any = torch.layer_norm if centers else torch.rms_norm
    recipe_name, calls_name, outcome = state.RECIPE, state.CALLS, (RAN_ON_TORCH, small_calls.TOO_SMALL)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            len(args) == 1
            and not kwargs
            and not is_compiling()
            and _trinorm_own.forward is original
            and functions[name] is function
        ):
            own = self.__dict__
            try:
                x, held, width = args[0], own["_parameters"], own[recipe_name].torch_width
                weight, bias = held["weight"], held["bias"] if centers else None
            except KeyError:
                width = 0
            if width and is_small(x, weight, width):
                own[calls_name][outcome] += 1
                if centers:
                    return kernel(x, own["normalized_shape"], weight, bias, own["eps"], False)
                return kernel(x, own["normalized_shape"], weight, own["eps"])
        return switched(self, *args, **kwargs)

    return forward
