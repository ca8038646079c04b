"""Where each kernel back end's launches live. They are imported late, because they need Triton."""

import importlib
from types import ModuleType

_MODULES = {
    "triton": "trinorm.ops.triangle_multiply.launches",
    "hopper": "trinorm.ops.triangle_multiply.hopper_launches",
}


def launch_module(backend: str) -> ModuleType:
    return importlib.import_module(_MODULES[backend])
