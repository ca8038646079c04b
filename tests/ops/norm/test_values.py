"""Results and gradients of the kernels, against float64."""

import random

import pytest
import torch
from support.accuracy import relative_error
from support.norms import CENTERS, by_formula, check, draw

import trinorm
from trinorm.ops.norm.options import LAYOUTS
from trinorm.ops.norm.triton.configs import Config
from trinorm.runtime.plan.launch import recording

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The same 50 columns as one tile, as several in registers, and streamed: whole, in segments, and by teams.
CONFIGS = {
    "one tile": Config(8, 64, 1),
    "chunks": Config(8, 32, 1, stages=3),
    "reread": Config(8, 32, 1, reread=True),
    "streamed": Config(32, 32, 1, streamed=True, programs_per_sm=0),
    "segments": Config(32, 16, 1, streamed=True, stages=3, programs_per_sm=2),
    "teams": Config(32, 16, 1, streamed=True, programs_per_sm=2, reread=True),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
each_norm = pytest.mark.parametrize("function", CENTERS)


def affine(function, *shape, **options):
    return draw(*shape, **options), draw(*shape, **options) if "layer_norm" in function else None


@each_config
@pytest.mark.parametrize(
    ("function", "dtype"),
    [("layer_norm", torch.float32), ("add_rms_norm", torch.bfloat16), ("add_layer_norm", torch.float16)],
)
def test_every_kernel(function, dtype, config, force_config, device):
    force_config(config)
    x, residual = (draw(35, 50, device=device, dtype=dtype) for _ in range(2))
    names = check(
        function, x, residual if "add" in function else None, *affine(function, 50, device=device, dtype=dtype)
    )
    assert ("norm_streamed_backward" in names) == config.streamed
    assert ("norm_segment_moments" in names) == (config in (CONFIGS["segments"], CONFIGS["teams"]))
    assert ("norm_segment_sums" in names) == (config.streamed and not config.reread)


@pytest.mark.parametrize("streamed", [False, True])
def test_partial_sums_with_64_bit_offsets(streamed, force_config, monkeypatch, device):
    monkeypatch.setattr("trinorm.ops.norm.triton.configs.LARGEST_SMALL_OFFSET", 0)
    force_config(Config(4, 16, 1, streamed, programs_per_sm=1))
    assert "add_shares_kernel" in check(
        "layer_norm", draw(19, 13, device=device), None, *affine("layer_norm", 13, device=device)
    )


@pytest.mark.parametrize(
    ("function", "width"),
    [("layer_norm", width) for width in (3, 72, 768, 5120, 16384, 65536 + 17)] + [("rms_norm", 3), ("rms_norm", 5120)],
)
def test_widths(function, width, device):
    weight, bias = affine(function, width, device=device, dtype=torch.bfloat16)
    check(function, draw(3 if width < 8192 else 1, width, device=device, dtype=torch.bfloat16), None, weight, bias)


@pytest.mark.parametrize(("function", "shape"), [("layer_norm", (19, 391)), ("add_rms_norm", (3, 513))])
def test_shifted_rows(function, shape, force_config, device):
    force_config(Config(2, 256, 1))
    x, residual = (draw(*shape, device=device, dtype=torch.float16) for _ in range(2))
    with recording() as records:
        check(function, x, residual if "add" in function else None, *affine(function, shape[1], device=device))
    assert [launch.settings["SHIFTED"] for launch, _ in records[:2]] == [True, True]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_shifted_rows_leave_their_neighbours_alone(device):
    x = draw(18, 387, device=device, dtype=torch.float16, grad=False)
    x[1::2] = torch.nan
    expected, before = trinorm.layer_norm(x[:17], 387), x[17].clone().fill_(7)
    x[17] = before
    trinorm.add_layer_norm(x[:17], None, 387, inplace=True)
    assert torch.equal(x[:17:2], expected[::2]) and expected[::2].isfinite().all()
    assert torch.equal(x[17], before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each_norm
def test_packed_rows_whose_first_chunk_lies_apart(function, dtype, force_config, device):
    force_config(Config(2, 16, 1, reread=True))
    x = draw(5, 104, device=device, dtype=dtype, grad=False) + 40 + 20 * (torch.arange(104, device=device) < 16)
    with recording() as records:
        check(function, x.requires_grad_(), None, *affine(function, 104, device=device))
    assert records[0][0].settings["PACKED"]


def test_width_one(device):
    x, weight, bias = draw(5, 1, device=device), draw(1, device=device), draw(1, device=device)
    y = trinorm.layer_norm(x, 1, weight, bias)
    y.sum().backward()
    assert torch.equal(y, bias.expand(5, 1))
    torch.testing.assert_close(x.grad, torch.zeros_like(x), atol=1e-4, rtol=0)
    assert (weight.grad.item(), bias.grad.item()) == (0, 5)
    check("rms_norm", x, None, weight, eps=0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    sizes = {"b": 2, "n": 19, "i": 3, "j": 5, "d": 24}
    x = draw(*(sizes[letter] for letter in layout.split("->")[0]), device=device, dtype=torch.bfloat16)
    check("layer_norm_transpose", x, None, *affine("layer_norm", 24, device=device), layout=layout)


@pytest.mark.parametrize(("layout", "shape"), [("bdn->bnd", (2, 1100, 3)), ("bnd->dbn", (2, 3, 1100))])
def test_wide_rows_change_layout(layout, shape, device):
    weight, bias = affine("layer_norm", 1100, device=device)
    assert "norm_streamed_forward" in check(
        "layer_norm_transpose", draw(*shape, device=device), None, weight, bias, layout=layout
    )


VIEWS = {
    "transposed": lambda base: base[0, :, 0].t(),
    "heads of a packed projection": lambda base: base[:, :, 1:3],
    "heads first": lambda base: base[:, :3, 1:3].transpose(1, 2),
    "every other column": lambda base: base[0, 0, :, ::2],
    "misaligned": lambda base: base.flatten()[1:65].view(4, 16),
    "repeated rows": lambda base: base[0, 0, :1].expand(3, 16),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_without_a_copy(view, device):
    x = view(draw(2, 5, 4, 16, device=device, dtype=torch.bfloat16))
    weight, bias = affine("layer_norm", x.shape[-1], device=device)
    check("layer_norm", x, None, weight, bias)
    with recording() as records:
        trinorm.layer_norm(x, x.shape[-1:], weight, bias)
    assert records[0][1][0] is x


def test_views_that_the_kernels_cannot_address(device):
    base = draw(3, 3, 3, 3, 8, device=device)
    check("rms_norm", base[:2, :2, :2, :2], None, draw(16, device=device)[::2])
    check("add_layer_norm", base[0, 0, :, :, :6], base[0, 1, :, :, 2:], draw(6, 3, device=device).t(), dims=2)
    negated = torch.randn(4, 8, device=device, dtype=torch.complex64).conj().imag
    check("rms_norm", negated, None, negated[0])


@each_config
def test_rows_far_from_zero(config, force_config, device):
    force_config(config)
    x = 40000 + torch.arange(4.0, device=device).repeat(2, 12)
    expected = torch.tensor([-1.342, -0.447, 0.447, 1.342], device=device).repeat(2, 12)
    torch.testing.assert_close(trinorm.layer_norm(x, 48), expected, atol=5e-4, rtol=0)
    constant = torch.full((2, 50), 40000.1, device=device)
    assert trinorm.layer_norm(constant, 50).abs().max() < 1e-4


@each_norm
def test_a_weight_with_zeros(function, device):
    weight = (torch.arange(32.0, device=device) % 2).requires_grad_()
    check(function, draw(5, 32, device=device), None, weight)


def test_weight_gradients_of_many_bf16_rows_are_summed_in_fp32(force_config, device):
    force_config(Config(4096, 4, 8))
    x, weight, bias = (
        draw(70000, 4, device=device, dtype=torch.bfloat16, grad=False),
        *affine("layer_norm", 4, device=device),
    )
    trinorm.layer_norm(x, 4, weight, bias).sum().backward()
    assert bias.grad.tolist() == [70000] * 4
    assert relative_error(weight.grad, by_formula(x.double(), 1, None, None, 1e-5, True).sum(0)) < 1e-5


@pytest.mark.filterwarnings("ignore:invalid value")
@each_config
@each_norm
def test_nan_and_infinity_stay_in_their_rows(function, config, force_config, device):
    force_config(config)
    x = draw(4, 50, device=device, grad=False)
    clean = getattr(trinorm, function)(x, 50)
    x[1, 49], x[2, 0] = torch.nan, torch.inf
    y = getattr(trinorm, function)(x, 50)
    assert torch.equal(y[[0, 3]], clean[[0, 3]])
    assert torch.equal(y.isnan(), by_formula(x, 1, None, None, 1e-5, CENTERS[function]).isnan())


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (3, 0)])
def test_empty_input(shape, backend, monkeypatch, device):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, (weight, bias) = draw(*shape, device=device), affine("layer_norm", shape[-1], device=device)
    y, total = trinorm.add_layer_norm(x, x, shape[-1], weight, bias)
    y.sum().backward()
    assert y.shape == total.shape == x.grad.shape == shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_the_sum_is_rounded_before_it_is_normalized(device):
    x, residual = (draw(4, 64, device=device, dtype=torch.bfloat16) for _ in range(2))
    y, total = trinorm.add_rms_norm(x, residual, 64, out_dtype=torch.float32)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(y, trinorm.rms_norm(total, 64, out_dtype=torch.float32), atol=1e-6, rtol=1e-6)


def scattered(shape, dtype, chance, device):
    """A tensor whose dimensions lie in memory in any order, with gaps."""
    order = list(range(len(shape)))
    if chance.random() < 0.3:
        chance.shuffle(order)
    base = torch.randn([shape[axis] + chance.choice((0, 0, 0, 3, 8)) for axis in order], device=device).to(dtype)
    view = base.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(-size, None) for size in shape)].requires_grad_(chance.random() < 0.8)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed, force_config, device):
    chance = random.Random(seed)
    function = chance.choice(["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "layer_norm_transpose"])
    columns = chance.choice([(7,), (16,), (40,), (100,), (3, 8), (2, 3, 5)])
    shape = [*(chance.randint(1, 3) for _ in range(chance.randint(0, 3))), *columns]
    options = {"eps": chance.choice([1e-5, 0.1]), "out_dtype": chance.choice([None, None, *DTYPES])}
    if function == "layer_norm_transpose":
        options["layout"], columns = chance.choice(LAYOUTS), (chance.choice([7, 16, 100]),)
        shape = [columns[0] if letter == "d" else chance.randint(1, 4) for letter in options["layout"].split("->")[0]]
    else:
        options |= {"dims": len(columns), "weight_offset": chance.choice([0.0, 1.0])}
    if "add" in function:
        options["residual_dtype"] = chance.choice([None, torch.float32])
    if chance.random() < 0.6:
        streamed, programs = chance.random() < 0.5, chance.choice([1, 4])
        force_config(Config(chance.choice([4, 8]), 32, 1, streamed, chance.choice([1, 3]), programs))

    def tensor(shape, likelihood=1.0):
        return scattered(shape, chance.choice(DTYPES), chance, device) if chance.random() < likelihood else None

    residual, bias = tensor(shape, 0.8 * ("add" in function)), tensor(columns, 0.7 * ("layer_norm" in function))

    def upstream(result):
        return scattered(result.shape, result.dtype, chance, device).detach()

    check(function, tensor(shape), residual, tensor(columns, 0.8), bias, upstream=upstream, **options)
