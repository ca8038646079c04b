"""Where each kernel back end's launches live. They are imported late, because they need Triton."""

import importlib
from types import ModuleType

_MODULES = {"triton": "trinorm.triangle.launches", "hopper": "trinorm.triangle.hopper_launches"}


def launch_module(backend: str) -> ModuleType:
    return importlib.import_module(_MODULES[backend])
