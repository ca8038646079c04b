"""What the folding tools get as they start: kernels, quick initial weights, and answers to imports that they lack."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from trinorm import compat
from trinorm.launcher.checkpoints import hasten_boltz, hasten_protenix, is_boltzs_command
from trinorm.launcher.collector import defer_full_collections, leave_imports_alone
from trinorm.launcher.imports import around_first_import, where_missing
from trinorm.launcher.options import RunOptions
from trinorm.launcher.precompile.start import start
from trinorm.launcher.truncated_normal import TruncatedNormal

_CUEQUIVARIANCE = "cuequivariance_torch"
# Each tool imports this among the first files of its model.
_INITIALIZERS = {
    "boltz": "boltz.model.layers.initialize",
    "openfold3": "openfold3.core.model.primitives.initialization",
    "protenix": "protenix.model.triangular.layers",
}


def prepare(options: RunOptions, notice: Callable[[nn.Module], None]) -> None:
    # A tool's own command has begun to import it before torch, and its model's first call ends its start.
    if not sys.modules.keys().isdisjoint((*_INITIALIZERS, "runner.batch_inference")):
        defer_full_collections()
    # Its model's files come only after seconds of other imports.
    if is_boltzs_command() and "predict" in sys.argv:
        start("boltz", options)
    for tool, name in _INITIALIZERS.items():
        around_first_import([name], functools.partial(_as_the_tool_starts, tool, options))
    _once_defined("boltz.model.models.boltz2", "Boltz2", functools.partial(hasten_boltz, notice=notice))
    _once_defined("runner.inference", "InferenceRunner", hasten_protenix)
    where_missing("fast_layer_norm_cuda_v2", str(Path(__file__).with_name("protenix_norm.py")))
    if _CUEQUIVARIANCE not in sys.modules and importlib.util.find_spec(_CUEQUIVARIANCE) is None:
        # Boltz and Protenix import this by default, in each call of a layer that is not patched.
        sys.modules[f"{_CUEQUIVARIANCE}.primitives.triangle"] = compat
        around_first_import(["rf3.model.layers.attention"], _with_the_package)


@contextlib.contextmanager
def _as_the_tool_starts(tool: str, options: RunOptions, module: ModuleType) -> Iterator[None]:
    start(tool, options)
    yield
    leave_imports_alone()
    if "truncnorm" in vars(module):
        vars(module)["truncnorm"] = TruncatedNormal(module.truncnorm)


def _once_defined(path: str, name: str, change: Callable[[Any], None]) -> None:
    @contextlib.contextmanager
    def then_change(module: ModuleType) -> Iterator[None]:
        yield
        if name in vars(module):
            change(vars(module)[name])
            leave_imports_alone()

    around_first_import([path], then_change)


@contextlib.contextmanager
def _with_the_package(module: ModuleType) -> Iterator[None]:
    """Answers RF3's layers where the program has told them to import the package.

    Code that only looks for it must not find it: RF3 would compute another formula, and OpenFold 3 expect more of it.
    """
    is_needed = getattr(sys.modules.get("foundry"), "SHOULD_USE_CUEQUIVARIANCE", False)
    is_lent = is_needed and sys.modules.setdefault(_CUEQUIVARIANCE, compat) is compat
    try:
        yield
    finally:
        if is_lent:
            del sys.modules[_CUEQUIVARIANCE]
