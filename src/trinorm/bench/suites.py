"""The suites by name. Each is the `SUITE` of the module of that name beside this one, imported only when it is run."""

import importlib

from trinorm.bench.case import Suite

SUITES = (
    "triangle",
    "lengths",
    "gpumode",
    "training",
    "portable",
    "sweep",
    "cards",
    "memory",
    "attention",
    "transition",
    "norm",
    "widths",
    "calls",
    "models",
    "layer",
    "prediction",
    "diffusion",
    "sharded",
)


def load_suite(name: str) -> Suite:
    if name not in SUITES:
        raise ValueError(f"suite is {name!r}, expected one of {', '.join(SUITES)}")
    suite: Suite = importlib.import_module(f"trinorm.bench.{name}").SUITE
    return suite
