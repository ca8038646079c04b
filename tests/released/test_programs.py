"""Programs that earlier releases exported still open, and run the kernels."""

from pathlib import Path

import pytest
import torch
from support.patching import assert_same
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map_only

import trinorm  # noqa: F401
from trinorm.runtime.plan.launch import recording

FOLDER = Path(__file__).parent
PROGRAMS = {
    "inference": {"norm", "norm_inplace", "triangle_multiply", "triangle_multiply_"},
    "gradient": {"norm", "norm_backward", "triangle_multiply_training", "triangle_multiply_backward"},
    "layers/layer_norm": {"norm_forward"},
    "layers/rms_norm": {"norm_forward"},
    "layers/transition": {"transition_forward"},
    "layers/triangle_attention": {"triangle_attention_forward"},
    "layers/triangle_multiplication": {"triangle_multiply_forward"},
    "layers/boltz_pair_block": {"triangle_multiply_forward", "triangle_attention_forward", "transition_forward"},
    "layers/boltz_diffusion_layer": {"single_layer_forward"},
    "layers/boltz_pair_bias_attention": {"single_layer_forward"},
    "layers/openfold3_atom_layer": {"single_layer_forward"},
    "layers/protenix_diffusion_layer": {"single_layer_forward"},
}


@pytest.fixture(autouse=True)
def kernels_or_an_error(isolated, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")


def assert_runs_kernels_to_its_result(name, run, device):
    if name.startswith("layers/"):
        expected = torch.load(FOLDER / "layers" / "calls.pt", device)[Path(name).name]["result"]
    else:
        expected = torch.load(FOLDER / "results.pt", device)[name]
    with recording() as records:
        assert_same(run(), expected, 1e-4)
    assert records


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch reads no program that a later release of it wrote")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_file(name, device):
    program = move_to_device_pass(torch.export.load(FOLDER / f"{name}.pt2"), device)
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    assert {target[1] for target in targets if target[0] == "trinorm"} == PROGRAMS[name]
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), program.example_inputs)
    assert_runs_kernels_to_its_result(name, lambda: program.module()(*args, **kwargs), device)


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_listing_on_any_torch(name, device):
    listing = torch.load(FOLDER / f"{name}.listing", device)
    assert all(f"torch.ops.trinorm.{operator}.default(" in listing["code"] for operator in PROGRAMS[name])
    here = torch.empty(0, device=device).device
    exec(listing["code"], scope := {"torch": torch, "device": lambda type: here})
    assert_runs_kernels_to_its_result(name, lambda: scope["forward"](None, *listing["arguments"])[0], device)


@pytest.mark.parametrize("text", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda text: text.split("(")[0])
def test_each_operator_still_takes_its_arguments(text):
    released = torch._C.parse_schema(text)
    today = getattr(torch.ops.trinorm, released.name.removeprefix("trinorm::")).default._schema
    assert today.is_backward_compatible_with(released), today
