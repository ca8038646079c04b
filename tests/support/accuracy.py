"""Error against a float64 result, judged beside eager PyTorch's in the same dtype."""

import torch


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm().clamp_min(1e-300)).item()


def assert_as_accurate(actual, eager, exact, *, arithmetic=None, name="result", ulps=1):
    """In 16 bits at most 1.1 times eager's L2 error and twice its maximum, in fp32 four times both; or else `ulps`."""
    assert actual.shape == exact.shape, f"{name} has shape {actual.shape}, expected {exact.shape}"
    assert actual.dtype == eager.dtype, f"{name} has dtype {actual.dtype}, expected {eager.dtype}"
    if exact.numel() == 0:
        return
    arithmetic = arithmetic or actual.dtype
    l2_factor, max_factor = (1.1, 2) if arithmetic.itemsize == 2 else (4, 4)
    ulp = ulps * torch.finfo(arithmetic).eps
    # Over few elements, the ratio of two L2 errors is itself noisy.
    l2_factor += 4 / exact.numel() ** 0.5
    l2, eager_l2 = relative_error(actual, exact), relative_error(eager, exact)
    assert l2 <= max(l2_factor * eager_l2, ulp / 2), f"{name}: L2 error {l2:.3e}, eager's {eager_l2:.3e}"
    worst, eager_worst = ((tensor.double() - exact).abs().max().item() for tensor in (actual, eager))
    limit = max(max_factor * eager_worst, ulp * exact.abs().max().item())
    assert worst <= limit, f"{name}: largest error {worst:.3e}, eager's {eager_worst:.3e}"
