"""With the limits that users have, a caller cannot tell whose kernel served."""

import random

import pytest
import torch
from support.accuracy import assert_as_accurate
from support.norms import CENTERS, by_formula, by_torch, draw

import trinorm
from trinorm.ops.norm.small_calls import HAS_RMS_KERNEL, TOO_SMALL, is_small
from trinorm.runtime.attempt import attempt

pytestmark = pytest.mark.usefixtures("default_routing")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.mark.parametrize("trains, rows", [(False, 1 << 14), (True, 3 << 14)])
def test_the_limits_are_those_of_the_manual(trains, rows, device):
    x = draw(1, 768, device=device, grad=trains)
    assert is_small(x.expand(rows - 1, -1), None, 768) and not is_small(x.expand(rows, -1), None, 768)


@pytest.mark.parametrize("function", CENTERS)
def test_random_small_calls_have_the_kernels_dtypes_and_accuracy(function, device):
    chance, center, reasons = random.Random(0), CENTERS[function], set()
    for _ in range(30):
        dtype, dims, offset = chance.choice(DTYPES), chance.choice([1, 1, 2]), chance.choice([0.0, 0.0, 0.0, 1.0])
        x = draw(3, 4, 24, device=device, dtype=dtype)
        x = x.transpose(0, 1) if chance.random() < 0.2 else x
        weight = draw(*x.shape[-dims:], device=device, dtype=chance.choice([dtype, dtype, torch.float32]))
        out_dtype = chance.choice([None, None, dtype, torch.float32])
        y, reason = attempt(
            getattr(trinorm, function), x, weight.shape, weight, eps=1e-5, weight_offset=offset, out_dtype=out_dtype
        )
        reasons.add(reason)
        assert y.is_contiguous() and y.dtype == (out_dtype or dtype)
        plain = by_torch(x.float(), dims, weight.float() + offset, None, 1e-5, center).to(y.dtype)
        exact = by_formula(wide := x.double(), dims, weight.double() + offset, None, 1e-5, center)
        assert_as_accurate(y, plain, exact)
        dy = torch.randn_like(y)
        dx, plain_dx, exact_dx = (torch.autograd.grad(*pair, dy)[0] for pair in ((y, x), (plain, x), (exact, wide)))
        # Torch's own CPU kernels round the statistics to 16 bits.
        if x.is_cuda or reason is None or dtype == torch.float32:
            assert_as_accurate(dx, plain_dx, exact_dx, name="dx")
    assert reasons == ({None, TOO_SMALL} if center or HAS_RMS_KERNEL else {None})
