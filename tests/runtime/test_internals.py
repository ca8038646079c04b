"""Private names of PyTorch and Triton are shortcuts, in one module."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trinorm

SOURCE = Path(trinorm.__file__).parent
LAYERS = ("runtime", "tuning", "blocks", "ops")

EVALUATE = """
import pkgutil, sys
import torch

if not torch.cuda.is_available():
    import support.interpreter_repairs
resolve_name = pkgutil.resolve_name

def refuse(name):
    # Triton 3.6 has no public way to declare an aggregate, and without one the portable kernels would serve.
    if name.startswith(("torch", "triton", "os")) and not name.endswith("_aggregate"):
        raise AttributeError(name)
    return resolve_name(name)

if sys.argv[1] == "without":
    pkgutil.resolve_name = refuse
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime import internals
from trinorm.runtime.verify import random_pass
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.plan.route import collecting_routes

assert (internals._functorch_is_active is None) == (sys.argv[1] == "without")
device, results = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
# Where dispatch modes cannot be counted, an operation that has no operator to show them must run its reference.
for operation in [each for each in OPERATIONS if each.has_operators]:
    case = next(iter(operation.cases.examples(device.type == "cuda")))
    inputs = random_pass.draw(operation, case, device)
    options = operation.settle(inputs, case.autocast, case.arguments)
    with collecting_routes() as routes:
        for _ in range(1 + (device.type == "cuda")):
            values = random_pass.evaluate(operation, inputs, options, operation.trains, tie(operation))
    results.append((values, [route.backend for route in routes]))
torch.save(results, sys.argv[1])
"""


def test_without_any_shortcut_the_same_kernels_give_the_same_bits(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for name in ("with", "without"):
        subprocess.run([sys.executable, "-c", EVALUATE, name], cwd=tmp_path, env=environment, check=True, timeout=900)
    quick, plain = (torch.load(tmp_path / name) for name in ("with", "without"))
    for (values, backends), (plain_values, plain_backends) in zip(quick, plain, strict=True):
        assert backends == plain_backends
        assert {"hopper", "triton"} >= set(backends) != set()
        torch.testing.assert_close(plain_values, values, rtol=0, atol=0)


def test_no_other_module_names_anything_private():
    private = re.compile(r"\b(torch|triton|tl|gl|gluon|dist|forward_ad)(\.\w+)*(\.| import )_[A-Za-z]")
    paths = [path for path in SOURCE.rglob("*.py") if path.name != "internals.py" and "bench" not in path.parts]
    assert not [f"{path}: {match[0]}" for path in paths if (match := private.search(path.read_text()))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trinorm."):
            yield from (node.module, *(f"{node.module}.{name.name}" for name in node.names))


def test_imports_form_no_cycle():
    modules = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    graph = {name: set(imports_of(path)) for name, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(modules)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    imported = {name.split(".")[1] for path in (SOURCE / layer).rglob("*.py") for name in imports_of(path)}
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])
