"""Patches each model of a process when it is first called."""

import inspect
import os
import threading
import warnings
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, nn

from trinorm.launcher import tools
from trinorm.launcher.collector import resume_full_collections
from trinorm.launcher.counts import Counts
from trinorm.launcher.first_calls import before_first_call, is_settled, settle
from trinorm.launcher.ledger import Ledger
from trinorm.launcher.options import RunOptions
from trinorm.patch.api import patch, unpatch
from trinorm.patch.report import tally_of_skipped
from trinorm.patch.state import recipe_of
from trinorm.patch.summary import UNPATCHED, Tally
from trinorm.runtime.internals import hidden_from_compiler
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.tracing import is_capturing, needs_reference


def start(options: RunOptions, ledger: Ledger) -> None:
    notice = _Watch(options, Counts(ledger)).notice
    tools.prepare(options, notice)
    before_first_call(notice)


class _Watch:
    def __init__(self, options: RunOptions, counts: Counts) -> None:
        self._options, self._counts = options, counts
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def notice(self, module: nn.Module) -> None:
        # Some programs make an activation, or a slice of their layers, in every call. Probes make their own modules.
        if not _has_new_weights(module) or _is_called_from("trinorm.patch."):
            settle(module)
        elif _can_probe():
            with self._lock:
                if not is_settled(module):
                    # The compiler may be following the frames of whatever called the model.
                    hidden_from_compiler(self._adopt)(module)
                    resume_full_collections()

    def _adopt(self, module: nn.Module) -> None:
        model = _model_of(module)
        new = [part for part in model.modules() if not is_settled(part)]
        # A model that the program has patched has its own options and exclusions. A lone layer is not worth a probe.
        if len(new) > 1 and not any(map(recipe_of, new)):
            self._patch(model)
        for part in new:
            settle(part)
            if recipe_of(part):
                self._counts.follow(part)

    def _patch(self, model: nn.Module) -> None:
        name, found = type(model).__name__, list(_unpatched_parts(model))
        parts = model if found == [model] else nn.ModuleList(found)
        try:
            # Activation checkpointing would expect to see the probes' saved tensors again.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                tally = tally_of_skipped(patch(parts, **self._options))
        except Exception as error:
            unpatch(parts)
            raise_if_interruption(error)
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            tally = Tally([(UNPATCHED, name, cause)])
            # The program's filters could hide a warning, or make it end the job.
            message = f"trinorm could not patch {name}, which runs unpatched. {cause}"
            warnings.showwarning(message, RuntimeWarning, "trinorm run", 0, line="")
        if tally:
            self._counts.add(tally)


def _has_new_weights(module: nn.Module) -> bool:
    return any(part._parameters and not is_settled(part) for part in module.modules())


def _can_probe() -> bool:
    """Under a tracer, a transform or a graph's capture, patching waits for a later call."""
    return not (is_capturing() or needs_reference() or _is_called_from("torch.fx."))


def _unpatched_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The whole module, unless the program has already called some of it."""
    if not any(map(recipe_of, module.modules())):
        yield module
    else:
        for child in module.children():
            if not is_settled(child):
                yield from _unpatched_parts(child)


def _model_of(module: nn.Module) -> nn.Module:
    """The outermost new module that holds this one and is running a method, such as `sample`."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",) and not _is_in(frame, "trinorm."):
            # Reading a frame's variables keeps their values alive until it returns, so outer ones are left alone.
            caller = frame.f_locals.get("self")
            if not isinstance(caller, nn.Module) or "_modules" not in vars(caller) or is_settled(caller):
                break
            if module in caller.modules():
                module = caller
    return module


def _is_called_from(package: str) -> bool:
    return any(_is_in(frame, package) for frame in _frames())


def _is_in(frame: FrameType, package: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(package)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
