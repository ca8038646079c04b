"""The public functions."""

import dataclasses
import fnmatch
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import nn

from trinorm.nn.fused import FusedModule
from trinorm.ops.triangle_multiply.checks import check_options
from trinorm.patch import state
from trinorm.patch.norm import claims_to_be_norm, is_shaped_like_norm, recognise_norm
from trinorm.patch.probe import Probe, Unfit, examine
from trinorm.patch.recipe import Recipe
from trinorm.patch.report import Report
from trinorm.patch.switch import override, recipe_of, restore, switch
from trinorm.patch.triangle import TriangleRecipe
from trinorm.patch.triangle_search import claims_to_be_triangle, is_shaped_like_triangle, recognise_triangle

Exclusion = str | type[nn.Module] | nn.Module


def patch(
    model: nn.Module,
    *,
    precision: str | None = None,
    memory: str | None = None,
    exclude: Iterable[Exclusion] | Exclusion = (),
) -> Report:
    """Switch the model's norm and triangle modules to trinorm's kernels, in place.

    A module is switched only if a probe shows that it computes what trinorm does. Its parameters, hooks and state-dict
    keys stay as they are.

    Args:
        precision, memory: `triangle_multiply`'s, for every triangle module. None keeps what an earlier call set.
        exclude: modules to leave alone, with all that they contain: by name (`*` is a wildcard), class or instance.

    Returns:
        A report that prints as a table. Its `switched` and `skipped` map module names to what runs, or to why not.
    """
    _check_model(model)
    check_options("outgoing", "after", 0.0, precision, memory)
    options = {name: value for name, value in (("precision", precision), ("memory", memory)) if value is not None}
    excluded = _excluded(model, exclude)

    # Nothing changes until every module has been judged.
    report = Report()
    recipes: dict[nn.Module, Recipe] = {}
    verdicts: dict[Hashable, Recipe | str] = {}
    fused: set[nn.Module] = set()
    for name, module in model.named_modules():
        recognise, expected = _recogniser(module)
        if recognise is None or module in fused:
            continue
        verdict = "it is excluded" if module in excluded else _judge(module, recognise, verdicts)
        if isinstance(verdict, TriangleRecipe):
            verdict = _with_options(verdict, module, options)
        if isinstance(verdict, TriangleRecipe) or isinstance(module, FusedModule):
            fused.update(module.children())
        if isinstance(verdict, Recipe):
            recipes[module], report.switched[name] = verdict, verdict.description
        elif expected:
            report.skipped[name] = verdict
        report._class_names[name] = type(module).__name__

    for module in model.modules():
        if module in recipes:
            switch(module, recipes[module])
        elif isinstance(module, FusedModule) and module not in excluded:
            override(module, {name: value for name, value in options.items() if name in module._options})
        else:
            restore(module)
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


def _recogniser(module: nn.Module) -> tuple[Callable[[nn.Module, Probe], Recipe] | None, bool]:
    """What to try on the module, if anything, and whether a failure is worth a line in the report."""
    if isinstance(module, torch.jit.ScriptModule):
        return None, False
    if is_shaped_like_triangle(module) or claims_to_be_triangle(module):
        return recognise_triangle, True
    if claims_to_be_norm(module):
        return recognise_norm, True
    return recognise_norm if is_shaped_like_norm(module) else None, False


def _judge(
    module: nn.Module, recognise: Callable[[nn.Module, Probe], Recipe], verdicts: dict[Hashable, Recipe | str]
) -> Recipe | str:
    if str(getattr(type(module).forward, "__module__", None)).startswith("trinorm."):
        return "it already runs on trinorm's kernels"
    if "forward" in vars(module):
        # Such a wrapper calls whichever forward the module had when it was set.
        return recipe_of(module) or "another library has replaced its forward"
    configuration = state.configuration(module)
    if configuration not in verdicts:
        try:
            verdicts[configuration] = examine(module, recognise)
        except Unfit as unfit:
            verdicts[configuration] = str(unfit)
    return verdicts[configuration]


def _with_options(recipe: TriangleRecipe, module: nn.Module, options: dict[str, str]) -> TriangleRecipe:
    earlier = recipe_of(module) or recipe
    chosen = {name: options.get(name, getattr(earlier, name, None)) for name in ("precision", "memory")}
    return dataclasses.replace(recipe, precision=chosen["precision"], memory=chosen["memory"])
