"""Whether a kernel may take a child's weights instead of calling it, and which weights stand for a LoRA layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from trinorm.runtime.device import indexed


def has_global_hooks() -> bool:
    return (
        len(every_module._global_forward_hooks) > 0
        or len(every_module._global_forward_pre_hooks) > 0
        or len(every_module._global_backward_hooks) > 0
        or len(every_module._global_backward_pre_hooks) > 0
    )


def is_intercepted(module: nn.Module, device: torch.device | None = None) -> bool:
    """Whether a call with inputs on `device`, or wherever the module wants them, does more than its class's forward."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ and (torch.compiler.is_compiling() or not _forward_is_idle(module, device))


def is_own_forward(module: nn.Module, function: Any) -> bool:
    """Whether this is a forward of the module's class or of a base class, bound to it."""
    return getattr(function, "__self__", None) is module and any(
        function.__func__ is vars(cls).get("forward") for cls in type(module).__mro__
    )


def wraps_own_forward(module: Any) -> bool:
    """Whether the `forward` on the instance is Accelerate's hook around the class's, or what its removal leaves."""
    is_accelerates = getattr(getattr(module.forward, "func", None), "__module__", None) == "accelerate.hooks"
    return is_own_forward(module, vars(module).get("_old_forward") if is_accelerates else module.forward)


def _forward_is_idle(module: Any, device: torch.device | None) -> bool:
    """Accelerate's `device_map` wraps every forward, mostly just to move inputs."""
    hook: Any = vars(module).get("_hf_hook")
    return wraps_own_forward(module) and (
        hook is None
        or (
            (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
            and not (hook.offload or hook.no_grad)
            and (
                device is None
                or hook.execution_device is None
                or indexed(torch.device(hook.execution_device)) == device
            )
        )
    )


def unadapted(child: Any) -> Any:
    """The layer inside one of PEFT's adapters, or else the child itself."""
    is_adapter = "base_layer" in child._modules and type(child).__module__.startswith("peft.")
    return child._modules["base_layer"] if is_adapter else child


def with_adapters(layer: Any, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None] | str:
    """The weight and bias of the linear map that an adapter makes of its base layer's, or why there is none."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear") or layer.fan_in_fan_out:
        return "has an adapter that is not LoRA"
    if layer.merged:
        return "has an adapter to unmerge" if layer.disable_adapters else (weight, bias)
    for name in () if layer.disable_adapters else layer.active_adapters:
        if name not in layer.lora_A:
            continue
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        if name in getattr(layer, "lora_variant", ()) or layer.use_dora.get(name):
            return "has a variant of LoRA, such as DoRA"
        if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or is_dropping(dropout)):
            return "has an adapter with dropout"
        if type(down) is not nn.Linear or type(up) is not nn.Linear or down.bias is not None:
            return "has an adapter whose layers are replaced"
        if any(is_intercepted(part, weight.device) for part in (down, up, dropout)):
            return "has an adapter that is hooked"
        weight, bias = _adapted(weight, bias, down, up, layer.scaling[name])
    return weight, bias


def is_dropping(dropout: nn.Dropout) -> bool:
    return dropout.training and dropout.p > 0


def _adapted(
    weight: Tensor, bias: Tensor | None, down: nn.Linear, up: nn.Linear, scale: float
) -> tuple[Tensor, Tensor | None]:
    # The sum is rounded once, by the kernels, and only if their arithmetic is narrower.
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
        weight = torch.addmm(weight.to(dtype), up.weight.to(dtype), down.weight.to(dtype), alpha=scale)
    if up.bias is not None:
        bias = scale * up.bias.to(dtype) if bias is None else bias + scale * up.bias.to(dtype)
    return weight, bias
