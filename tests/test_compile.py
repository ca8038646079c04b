"""Every kernel compiles for every target: the interpreter accepts what the compiler rejects, and cannot run Gluon."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.descriptors import unset_descriptors
from support.targets import TARGETS

import trinorm

# `make test` puts Triton 3.3.1, 3.6.0 and the newest release here. Without them, the installed one is tried.
TRITONS = {folder.name: [str(folder)] for folder in sorted(Path(sys.prefix).glob("tritons/*"))} or {"installed": []}
OLDEST = "3.3.1"
# Cards with little shared memory stream the backward pass instead, at most widths.
RESIDENT = {
    f"trinorm.ops.triangle_multiply.triton.{name}.{name}_kernel" for name in ("finish_backward", "project_backward")
}
# The bytes that a kernel may spill at the usual widths. These fill every register, and their configurations were the
# fastest on Triton 3.6 in spite of it. Any other kernel may spill nothing.
SPILLS = {
    "attention_hopper_kernel": 64,
    "attention_kernel": 48,
    "bias_backward_hopper_kernel": 16,
    "finish_backward_hopper_kernel": 112,
    "finish_backward_kernel": 192,
    "finish_backward_streamed_hopper_kernel": 112,
    "finish_hopper_kernel": 16,
    "fused_kernel": 32,
    "gated_backward_kernel": 144,
    "linear_kernel": 128,
    "project_backward_hopper_kernel": 64,
    "project_backward_kernel": 128,
    "project_backward_streamed_hopper_kernel": 16,
    "projection_hopper_kernel": 16,
    "rows_norm_backward_kernel": 80,
}
# Triton 3.9 needs more registers: a few for any kernel that is near the limit, and many for these.
LATER_ALLOWANCE = 48
LATER_SPILLS = {
    "attention_hopper_kernel": 192,
    "attention_kernel": 176,
    "finish_backward_hopper_kernel": 432,
    "finish_backward_kernel": 320,
    "finish_backward_streamed_hopper_kernel": 256,
    "finish_hopper_kernel": 176,
    "fused_kernel": 96,
    "project_backward_hopper_kernel": 176,
    "project_backward_streamed_hopper_kernel": 256,
    "project_hopper_kernel": 112,
    "transition_weight_gradients_kernel": 112,
}


@pytest.mark.parametrize(
    ("release", "arch"), [(each, arch) for each in TRITONS for arch in (["sm_80"] if each == OLDEST else TARGETS)]
)
def test_kernels_compile_and_fit(release, arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([*TRITONS[release], *sys.path])
    command = [sys.executable, "-m", "support.compile_sample", arch, release]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr[-4000:]
    header, *launches = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"'))
    for folder in TRITONS[release]:
        assert Path(folder, f"triton-{header['triton']}.dist-info").exists(), "another Triton was imported"
    facts, version = TARGETS[arch], header["triton"]
    faults = [f"{launch['settings']}: {fault}" for launch in launches if (fault := fault_of(launch, facts, version))]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    expected = {name for name in entry_points() if arch == "sm_90" or ".hopper." not in name}
    optional = RESIDENT if arch in ("sm_120", "gfx942") else set()
    assert {launch["kernel"] for launch in launches} | optional == expected, "some kernel is in no case of the registry"
    assert arch != "sm_90" or any(launch["hints"]["found"] for launch in launches if "hints" in launch)


@pytest.mark.parametrize(("descriptor", "unset"), [("UR4", []), ("UR8", ["20"]), ("URZ", ["20"])])
def test_products_through_unset_descriptors_are_found(descriptor, unset):
    code = ["UMOV UR6, 0x40", "UMOV UR7, 0x1", f"HGMMA.64x64x16.F32 R24, R4, gdesc[{descriptor}], R24", "EXIT"]
    assert unset_descriptors("".join(f"/*{16 * at:04x}*/ {line} ;\n" for at, line in enumerate(code))) == unset


def entry_points():
    """The jit functions that no other one mentions."""
    source, functions, mentioned = Path(trinorm.__file__).parent, {}, set()
    for path in [*source.glob("ops/**/*.py"), *source.glob("blocks/**/*.py")]:
        tree, module = ast.parse(path.read_text()), ".".join(path.relative_to(source.parent).with_suffix("").parts)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and any(".jit" in ast.unparse(each) for each in node.decorator_list):
                mentioned |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
                functions |= {f"{module}.{node.name}": node.name} if node in tree.body else {}
    return {full_name for full_name, name in functions.items() if name not in mentioned}


def allowed_spill(kernel, version):
    name = kernel.rpartition(".")[2]
    later = 0 if version.startswith("3.6.") else LATER_SPILLS.get(name, LATER_ALLOWANCE)
    return max(SPILLS.get(name, 0), later)


def fault_of(launch, facts, version):
    if "error" in launch:
        return f"{launch['kernel']}: {launch['error']}"
    if "hints" in launch and launch["hints"]["asked"] != launch["hints"]["found"]:
        return f"{launch['kernel']} has other L2 hints in its machine code than it asked for: {launch['hints']}"
    if launch["shared"] > facts.shared_memory:
        return f"{launch['kernel']} needs {launch['shared']} bytes of shared memory, of {facts.shared_memory}"
    if launch["tensor_memory"] > 512:
        return f"{launch['kernel']} needs {launch['tensor_memory']} columns of tensor memory, of 512"
    if launch["unset"]:
        return f"{launch['kernel']} may multiply through unset descriptors, at {launch['unset']}"
    if launch["overwritten"]:
        return f"{launch['kernel']} refills {launch['overwritten']} while a product may still read them"
    if launch.get("overtaken"):
        return f"{launch['kernel']} may refill shared memory before its loads finish, at {launch['overtaken']}"
    if launch.get("exposed"):
        return f"{launch['kernel']} does not end with keep_barriers for {launch['exposed']}"
    if launch["spilled"] > allowed_spill(launch["kernel"], version):
        return f"{launch['kernel']} spills {launch['spilled']} bytes"
    return None
