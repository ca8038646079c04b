"""The shortest way from a switched `nn.LayerNorm` or `nn.RMSNorm` to torch's kernel, for the calls that it serves.

Such a call takes about 12 µs, so each frame and look-up on the way shows in a model's time.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import layer_norm, nn, rms_norm
from torch.compiler import is_compiling

from trinorm.ops.norm.small_calls import is_small
from trinorm.patch.state import CALLS, FUSED, RECIPE

_CENTERS = {nn.LayerNorm.forward: True, nn.RMSNorm.forward: False}


def with_shortcut(own_forward: Any, switched_forward: Callable[..., Any]) -> Callable[..., Any]:
    """`switched_forward`, behind the shortcut if the module's own forward is one of those two."""
    if own_forward not in _CENTERS:
        return switched_forward
    centers = _CENTERS[own_forward]

    @functools.wraps(own_forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not is_compiling():
            own = self.__dict__
            held, width = own["_parameters"], getattr(own.get(RECIPE), "torch_width", 0)
            if width and "weight" in held and (not centers or "bias" in held):
                x, weight = args[0], held["weight"]
                if is_small(x, weight, width):
                    own[CALLS][FUSED] += 1
                    if centers:
                        return layer_norm(x, own["normalized_shape"], weight, held["bias"], own["eps"], False)
                    return rms_norm(x, own["normalized_shape"], weight, own["eps"])
        return switched_forward(self, *args, **kwargs)

    return forward
