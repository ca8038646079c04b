"""A prediction that fits in memory unpatched also fits patched."""

import contextlib
import itertools

import pytest
import torch
from support.folding import load
from support.patching import with_patched_copy
from support.sampling import boltz_arguments, boltz_sampler, protenix_arguments, protenix_sampler, seeded

import trinorm
from trinorm.bench.suites import fit
from trinorm.patch.layers.sampling import Prepared

_PACKAGES = {
    "Boltz-2": ["boltz.model.models.boltz2"],
    "OpenFold 3": ["openfold3.projects.of3_all_atom.model"],
    "Protenix": ["protenix.model.protenix", "cuequivariance_ops_torch"],
}


@pytest.mark.parametrize(
    ("build", "method", "inputs"),
    [(boltz_sampler, "sample", boltz_arguments), (protenix_sampler, "sample_diffusion", protenix_arguments)],
)
def test_a_loop_that_runs_out_beside_its_prepared_run_starts_again_without(build, method, inputs, device, monkeypatch):
    own, arguments = build(device), inputs(device, [4, 7, 1])
    patched, report = with_patched_copy(own)
    seeded(getattr(patched, method), arguments)
    step, steps = Prepared.__call__, itertools.count(1)

    def crowding(*args):
        if next(steps) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return step(*args)

    monkeypatch.setattr(Prepared, "__call__", crowding)
    actual, expected = (seeded(getattr(each, method), arguments) for each in (patched, own))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2)
    assert "a prepared run does not fit in memory" in report.summary()


def _model(tool, device):
    for package in _PACKAGES[tool]:
        load(package)
    return fit.shortened(tool, device)


def _peak(tool, model, tokens, limit=float("inf")):
    """None if the prediction does not fit."""
    for module in model.modules():
        # OpenFold 3 chooses its chunks by what fits, and remembers them.
        if tuner := getattr(module, "chunk_size_tuner", None):
            module.chunk_size_tuner = type(tuner)()
    torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(torch.OutOfMemoryError), fit.limited(limit, next(model.parameters()).device):
        assert fit.predict(tool, model, tokens)["coordinates"].isfinite().all()
        return torch.cuda.max_memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [128, 512])
@pytest.mark.parametrize("tool", fit.TOOLS)
def test_no_limit_stops_only_the_patched_model(tool, tokens, device):
    model, weights = _model(tool, device), torch.cuda.memory_allocated()
    rest = _peak(tool, model, tokens) - weights
    limits = [weights + share * rest for share in (1.2, 0.9, 0.6, 0.3)]
    trinorm.patch(model)
    too_low = [limit for limit in limits if not _peak(tool, model, tokens, limit)]
    trinorm.unpatch(model)
    assert limits[0] not in too_low and not [limit for limit in too_low if _peak(tool, model, tokens, limit)]


@pytest.mark.gpu
def test_the_peaks_of_boltz(device):
    before, model = torch.cuda.memory_allocated(), _model("Boltz-2", device)
    trinorm.patch(model)
    assert _peak("Boltz-2", model, 384) - before < 4.5e9
    assert _peak("Boltz-2", model, 1024) - before < 8.5e9
