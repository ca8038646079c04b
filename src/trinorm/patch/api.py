"""The public functions."""

import fnmatch
from collections.abc import Iterable

import torch
from torch import nn

from trinorm.nn.fused import FusedModule
from trinorm.ops.arguments import check_memory, check_precision
from trinorm.patch import state
from trinorm.patch.judge import Judge
from trinorm.patch.recipe import Recipe
from trinorm.patch.report import Report
from trinorm.patch.switch import override, restore, switch
from trinorm.patch.verify import install

Exclusion = str | type[nn.Module] | nn.Module


def patch(
    model: nn.Module,
    *,
    precision: str | None = None,
    memory: str | None = None,
    exclude: Iterable[Exclusion] | Exclusion = (),
    verify: bool = False,
) -> Report:
    """Switch the model's norms, pair blocks with their layers, and diffusion layers to trinorm's kernels, in place.

    A module is switched only if a proof shows that it computes what trinorm does. Its parameters, hooks and state-dict
    keys stay as they are.

    Args:
        precision, memory: for every operation that takes them. None keeps what an earlier call set.
        exclude: modules to leave alone, with all that they contain: by name (`*` is a wildcard), class or instance.
        verify: on each layer's first call, judge its result beside the model's own code, against a float64 run. The
            report's `summary()` has the errors. A layer beyond its limit runs its own forward from then on.

    Returns:
        A report that prints as a table. Its `switched` and `skipped` map module names to what runs, or to why not.
        Its `summary()` tells, at any later time, what ran fused, what fell back and why.
    """
    _check_model(model)
    check_precision(precision)
    check_memory(memory)
    options = {name: value for name, value in (("precision", precision), ("memory", memory)) if value is not None}
    excluded = _excluded(model, exclude)

    # Nothing changes until every module has been judged.
    report, judge = Report(), Judge()
    recipes: dict[nn.Module, Recipe] = {}
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in covered:
            continue
        report._class_names[name] = type(module).__name__
        if isinstance(module, torch.jit.ScriptModule):
            report.skipped[name] = "it is TorchScript, whose code cannot be switched"
            covered.update(module.modules())
            continue
        verdict = "it is excluded" if module in excluded else judge.verdict(module)
        if isinstance(verdict, Recipe) and any(module._modules[child] in excluded for child in verdict.needs):
            verdict = "a module in it is excluded"
        if isinstance(module, FusedModule) or (isinstance(verdict, Recipe) and verdict.covers_children):
            covered.update(module.modules())
        if isinstance(verdict, Recipe):
            recipes[module] = verdict
        elif verdict is not None and judge.is_expected(module):
            report.skipped[name] = verdict

    for name, module in model.named_modules():
        if module in recipes:
            switch(module, recipes[module], options)
            chosen = [f"{option}={value}" for option, value in state.options_of(module).items()]
            report.switched[name] = ", ".join([recipes[module].description, *chosen])
            report._calls[name] = state.calls_of(module)
        elif isinstance(module, FusedModule) and module not in excluded:
            override(module, {option: value for option, value in options.items() if option in module._options})
        else:
            restore(module)
    if verify:
        install({name: module for name, module in model.named_modules() if module in recipes})
    return report


def unpatch(model: nn.Module) -> None:
    """Give every module that `patch` switched its own forward and class again."""
    _check_model(model)
    for module in model.modules():
        restore(module)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def _excluded(model: nn.Module, exclude: Iterable[Exclusion] | Exclusion) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for item in [exclude] if isinstance(exclude, str | type | nn.Module) else exclude:
        if isinstance(item, str):
            found = [module for name, module in named if name == item or fnmatch.fnmatchcase(name, item)]
        elif isinstance(item, type):
            found = [module for _, module in named if isinstance(module, item)]
        elif isinstance(item, nn.Module):
            found = [module for _, module in named if module is item]
        else:
            raise TypeError(f"exclude holds a {type(item).__name__}, expected module names, classes or modules")
        if not found and not isinstance(item, type):
            raise ValueError(f"exclude holds {item!r}, which matches nothing in model.named_modules()")
        excluded.update(part for module in found for part in module.modules())
    return excluded
