import pytest
import torch
from support.accuracy import assert_as_accurate

from trinorm.bench.limits import tf32
from trinorm.ops.denoiser import reference
from trinorm.ops.denoiser.api import DENOISER, prepare_denoiser
from trinorm.ops.denoiser.cases import case
from trinorm.ops.denoiser.weights import GROUPS, Widths, layers_in
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.stacks import stacked
from trinorm.runtime.verify.random_pass import draw, widened

TOKENS, ATOMS = 5, 21


def drawn(device, precision, **settings):
    """Two structures of two samples, with two token layers, every kind of index, and one with no token kept."""
    chosen = case((2, 2, TOKENS, ATOMS), Widths(8, 12, 16, 32), (2, 2), (8, 12), precision=precision, **settings)
    inputs, generator = draw(DENOISER, chosen, device), torch.Generator().manual_seed(0)
    # Unsorted, with atoms of no token, a token of no atom, and one of more atoms than a program takes at once.
    tokens = torch.tensor([[0] * 10 + [4, -1, 1, 4, TOKENS, 1, 2, 2, 0, 1, -1], [*range(TOKENS)] * 4 + [3]])
    keys = torch.arange(3)[:, None] * 8 + torch.stack([torch.arange(-2, 10), torch.arange(12).flip(0)])[:, None]
    mask = torch.rand(2, 3, 12, generator=generator) > 0.3
    mask[0, 2] = False
    inputs["mask"][1] = 0
    inputs |= {"atom_tokens": tokens.to(device), "window_keys": keys.to(device), "window_mask": mask.to(device)}
    further = {
        f"transformer.1.{name}": inputs[name] if inputs[name] is None else inputs[name].flip(-1)
        for name in GROUPS["transformer"]
    }
    return inputs | further, chosen.arguments


@pytest.mark.parametrize(
    "precision, pair, chains",
    [("ieee", None, False), ("bfloat16", 6, True), pytest.param("ieee", 6, False, marks=pytest.mark.gpu)],
)
def test_a_run_against_float64(device, precision, pair, chains):
    kinds = {"chains_keys": chains, "keeps_tokens": not pair}
    inputs, arguments = drawn(device, precision, pair=pair, **kinds)
    if pair:
        inputs = {name: each if each is None else torch.stack([each] * 2, -1)[..., 1] for name, each in inputs.items()}
    layers = {group: layers_in(inputs, group) for group in GROUPS}
    run = prepare_denoiser(inputs["x"], inputs, layers, eps=1e-5, count_eps=1e-6, precision=precision, **kinds)
    inputs |= {"x": inputs["x"].flip(2), "level": inputs["level"] + 1}
    with run, recording() as records:
        results = dict(zip(DENOISER.outputs, run(inputs["x"], inputs["level"]), strict=True))
    names = [launch.name for launch, _ in records]
    assert "windows_kernel" in names and not {"pair_bias_kernel", "mask_kernel"} & {*names}
    # Of the conditioning, the pooled atoms, the two maps of tokens, two of the layers' conditions, and each
    # layer's attention: no weight's.
    assert names.count("operand_kernel") == 10

    options = stacked(DENOISER, **{group: len(each) for group, each in layers.items()}).check(inputs, None, *arguments)
    with tf32(False):
        eager = reference.denoiser(inputs, options)
    exact = reference.denoiser(*widened(inputs, options, torch.float64))
    for name in ["y"] if pair else ["y", "tokens"]:
        assert_as_accurate(results[name], eager[name], exact[name], arithmetic=operand_dtype(precision))


@pytest.mark.parametrize(
    "name, shape",
    [("level", (1,)), ("atoms", (2, 20, 16)), ("encoder_pair", (2, 3, 4, 12, 2)), ("decoder_up_weight", (32, 5))],
)
def test_a_wrong_shape_is_named(name, shape, device):
    inputs, arguments = drawn(device, None)
    with pytest.raises(ValueError, match=f"^{name} has"):
        DENOISER.check(inputs | {name: torch.zeros(shape, device=device)}, None, *arguments)


@pytest.mark.gpu
def test_more_windows_than_a_grid_has_rows(device):
    windows = 66_000
    chosen = case((1, 1, 4, 8 * windows), Widths(8, 12, 16, 32), (1, 1), (8, 12), precision="ieee")
    inputs = draw(DENOISER, chosen, device)
    inputs["window_keys"] = (torch.arange(windows)[:, None] * 8 + torch.arange(-2, 10))[None].to(device)
    inputs["atom_tokens"] = (torch.arange(8 * windows, device=device) % 50_000)[None]
    layers = {group: layers_in(inputs, group) for group in GROUPS}
    with prepare_denoiser(inputs["x"], inputs, layers, eps=1e-5, count_eps=1e-6, precision="ieee") as run:
        y, _ = run(inputs["x"], inputs["level"])
    exact = reference.denoiser(*widened(inputs, DENOISER.check(inputs, None, *chosen.arguments), torch.float64))["y"]
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=1e-3)
