"""Whole predictions at their real widths, under limits on the GPU's memory."""

import pytest
import torch
from support.folding import load

import trinorm
from trinorm.bench.suites import fit

pytestmark = pytest.mark.gpu
_PACKAGES = {
    "Boltz-2": ["boltz.model.models.boltz2"],
    "OpenFold 3": ["openfold3.projects.of3_all_atom.model"],
    "Protenix": ["protenix.model.protenix", "cuequivariance_ops_torch"],
}


def _model(tool, device):
    for package in _PACKAGES[tool]:
        load(package)
    return fit.shortened(tool, device)


def _peak(tool, model, tokens):
    torch.cuda.reset_peak_memory_stats()
    coordinates = fit.predict(tool, model, tokens)["coordinates"].cpu()
    return torch.cuda.max_memory_allocated(), coordinates


@pytest.mark.parametrize("tool", fit.TOOLS)
def test_a_prediction_that_fits_unpatched_fits_patched(tool, device):
    """No limit below the unpatched peak lets that model through. The first call also proves its modules."""
    model = _model(tool, device)
    unpatched = {tokens: _peak(tool, model, tokens) for tokens in (128, 384, 800)}
    trinorm.patch(model)
    for tokens, (peak, expected) in unpatched.items():
        with fit.limited(peak, device):
            _, coordinates = _peak(tool, model, tokens)
        assert (coordinates - expected).norm() < 0.1 * expected.norm()


def test_the_peaks_of_boltz(device):
    before, model = torch.cuda.memory_allocated(), _model("Boltz-2", device)
    trinorm.patch(model)
    for tokens, most in (384, 4.5e9), (1024, 8.5e9):
        assert _peak("Boltz-2", model, tokens)[0] - before < most
