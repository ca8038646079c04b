"""Where a tool's checkpoint must replace every weight, none is drawn first. Its later random numbers stay the same."""

import contextlib
import functools
import os
import sys
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from trinorm.launcher.twister import are_known, skip_numpy, skip_torch


def is_boltzs_command() -> bool:
    return Path(sys.argv[0]).name == "boltz" or Path(sys.argv[0]).match("boltz/main.py")


def hasten_boltz(own: Any, notice: Callable[[nn.Module], None]) -> None:
    """Changes the class `Boltz2`. A later release's own methods stay."""

    def load_from_checkpoint(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if cls is own and kwargs.get("strict") is True and _may_skip():
                stack.enter_context(_without_draws("boltz.model.layers.initialize"))
                stack.enter_context(mock.patch.object(torch, "load", functools.partial(_mapped, torch.load)))
            return super(own, cls).load_from_checkpoint(*args, **kwargs)

    def on_predict_start(model: nn.Module) -> None:
        """The loader's workers have begun on the first input, so the model is patched while it would wait."""
        super(own, model).on_predict_start()
        notice(model)

    methods: dict[str, Any] = {
        "load_from_checkpoint": classmethod(load_from_checkpoint),
        "on_predict_start": on_predict_start,
    }
    # Lightning ends by copying the model off the GPU, which takes seconds. The command never reads it again.
    if is_boltzs_command():
        methods["cpu"] = lambda model: model.to("meta")
    for name, method in methods.items():
        if name not in vars(own):
            setattr(own, name, method)


def hasten_protenix(own: Any) -> None:
    """Changes the class `InferenceRunner`, whose constructor builds the model and loads it."""
    construct = own.__init__

    @functools.wraps(construct)
    def __init__(runner: Any, configs: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            if type(runner) is own and getattr(configs, "load_strict", False) is True and _may_skip():
                stack.enter_context(
                    _without_draws("protenix.model.triangular.layers", "protenix.model.modules.primitives")
                )
            construct(runner, configs, *args, **kwargs)

    own.__init__ = __init__


def _may_skip() -> bool:
    # Two threads at once would undo each other's replacements.
    return threading.current_thread() is threading.main_thread() and are_known()


@contextlib.contextmanager
def _without_draws(*initializers: str) -> Iterator[None]:
    """Of torch's `Linear`, and of these modules' `trunc_normal_init_`. The generators then jump past them."""
    owed, thread = Counter[Any](), threading.get_ident()

    def owing(draw: Any, skip: Callable[[int], None], *args: Any, **kwargs: Any) -> Any:
        weight: Any = args[0] if args else None
        is_usual = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is torch.float32
        if not is_usual or kwargs.get("generator") or threading.get_ident() != thread:
            return draw(*args, **kwargs)
        owed[skip] += weight.numel()
        return weight

    places: list[Any] = [(sys.modules.get(name), "trunc_normal_init_", skip_numpy) for name in initializers]
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [skip(count) for skip, count in owed.items()])
        for module, name, skip in [(nn.init, "kaiming_uniform_", skip_torch), *places]:
            if draw := getattr(module, name, None):
                stack.enter_context(mock.patch.object(module, name, functools.partial(owing, draw, skip)))
        yield


def _mapped(load: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning opens the file itself, and torch would read it in small pieces."""
    path = getattr(file, "name", None)
    if isinstance(path, str) and os.path.isabs(path) and zipfile.is_zipfile(path):
        file, kwargs = path, {"mmap": True, **kwargs}
    return load(file, *args, **kwargs)
