"""Shortens the time from Boltz's start to its first prediction. Its weights and random numbers stay the same."""

import contextlib
import os
import sys
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from trinorm.launcher.twister import are_known, skip_numpy, skip_torch


def shorten_start(own: Any, notice: Callable[[nn.Module], None]) -> None:
    """Of the class `Boltz2`. A later release's own methods stay."""

    def load_from_checkpoint(cls: Any, *args: Any, **kwargs: Any) -> Any:
        is_overwritten = cls is own and kwargs.get("strict") is True
        # Two threads at once would undo each other's replacements.
        is_quick = is_overwritten and threading.current_thread() is threading.main_thread() and are_known()
        with _loading_quickly() if is_quick else contextlib.nullcontext():
            return super(own, cls).load_from_checkpoint(*args, **kwargs)

    def on_predict_start(model: nn.Module) -> None:
        """The loader's workers have begun on the first input, so the model is patched while it would wait."""
        super(own, model).on_predict_start()
        notice(model)

    methods = {"load_from_checkpoint": classmethod(load_from_checkpoint), "on_predict_start": on_predict_start}
    for name, method in methods.items():
        if name not in vars(own):
            setattr(own, name, method)


@contextlib.contextmanager
def _loading_quickly() -> Iterator[None]:
    """The checkpoint is mapped, not read. Initial weights are not drawn, and the generators then move past them."""
    initialize, owed, thread = sys.modules["boltz.model.layers.initialize"], Counter[Any](), threading.get_ident()

    def undrawn(owner: Any, name: str, skip: Callable[[int], None]) -> Any:
        draw = getattr(owner, name)

        def owing(weight: Any, *args: Any, **kwargs: Any) -> Any:
            is_usual = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is torch.float32
            if not is_usual or kwargs.get("generator") or threading.get_ident() != thread:
                return draw(weight, *args, **kwargs)
            owed[skip] += weight.numel()
            return weight

        return mock.patch.object(owner, name, owing)

    def mapping(file: Any, *args: Any, load: Any = torch.load, **kwargs: Any) -> Any:
        path = getattr(file, "name", None)
        if isinstance(path, str) and os.path.isabs(path) and zipfile.is_zipfile(path):
            file, kwargs = path, {"mmap": True, **kwargs}
        return load(file, *args, **kwargs)

    try:
        with (
            undrawn(nn.init, "kaiming_uniform_", skip_torch),
            undrawn(initialize, "trunc_normal_init_", skip_numpy),
            mock.patch.object(torch, "load", mapping),
        ):
            yield
    finally:
        for skip, count in owed.items():
            skip(count)
