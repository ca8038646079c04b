"""The suites by name. Each is the `SUITE` of a module in this folder, imported only when it is run."""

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
    "fit",
    "attention",
    "transition",
    "msa",
    "norm",
    "widths",
    "calls",
    "models",
    "layer",
    "pairformer",
    "prediction",
    "openfold3",
    "protenix",
    "potentials",
    "command",
    "diffusion",
    "sampler",
    "sharded",
)
# The modules whose name says more than the one that users type.
_MODULES = {"cards": "other_cards", "widths": "norm_widths", "calls": "norm_host_time", "layer": "pair_block"}


def load_suite(name: str) -> Suite:
    if name not in SUITES:
        raise ValueError(f"suite is {name!r}, expected one of {', '.join(SUITES)}")
    suite: Suite = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}").SUITE
    return suite
