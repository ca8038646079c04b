"""Writes the calls of a patched tool's prediction to trinorm/launcher/precompile/. Run it when they have changed:

python tests/launcher/record_calls.py boltz    # or openfold3, protenix
"""

# ruff: noqa: E402
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch

sys.path.append(str(Path(__file__).resolve().parent.parent))


def _layer_norm_in_fp32(*arguments):
    with torch.autocast("cpu", enabled=False):
        return torch.layer_norm(*(each.float() if torch.is_tensor(each) else each for each in arguments))


# What CUDA's autocast does and the CPU's does not. trinorm reads this when it is imported.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("layer_norm", _layer_norm_in_fp32, "AutocastCPU")

from trinorm.bench.case import Draw
from trinorm.bench.suites import boltz_model
from trinorm.launcher import watch
from trinorm.launcher.precompile.calls import RECORDED, as_line, file_of
from trinorm.runtime import arithmetic
from trinorm.runtime.plan import passes

CPU = torch.device("cpu")
# With one more residue it has the recorded numbers of tokens and atoms. OpenFold 3 leaves the last oxygen out.
SEQUENCE = "L" * 42


def boltz():
    model = boltz_model.random_model(boltz_model._sizes(384, 128, 128, lambda layers: min(layers, 2)), CPU)
    batch = boltz_model.features(RECORDED.tokens, RECORDED.sequences, Draw(CPU))
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        model(batch, recycling_steps=0, num_sampling_steps=2, max_parallel_samples=5, run_confidence_sequentially=True)


def openfold3():
    from support import openfold3_job

    openfold3_job.predict(SEQUENCE + "R")


def protenix():
    from support import protenix_job

    with torch.autocast("cuda", torch.bfloat16):
        protenix_job.predict(SEQUENCE + "H")


@contextlib.contextmanager
def as_on_a_gpu():
    """The tools turn autocast and TF32 on and off for CUDA alone. The references stand in for the kernels."""
    begin, is_on, tf32 = torch.autocast.__init__, torch.is_autocast_enabled, arithmetic.tf32_is_allowed
    dtype_of = torch.get_autocast_dtype
    with (
        mock.patch.object(torch.autocast, "__init__", lambda it, device_type, *a, **k: begin(it, "cpu", *a, **k)),
        mock.patch.object(torch, "is_autocast_enabled", lambda device_type="cpu": is_on(device_type)),
        mock.patch.object(torch, "get_autocast_dtype", lambda device_type: dtype_of("cpu")),
        mock.patch.object(arithmetic, "tf32_is_allowed", lambda device: tf32(torch.device("cuda"))),
        mock.patch.dict(os.environ, TRINORM_BACKEND="torch"),
    ):
        yield


def recorded(tool):
    lines, route_of = {}, passes.route_of

    def noting(operation, call, **keywords):
        # Calls that do not grow with the input are a proof's, or too small for a kernel.
        size = next(iter(call.given.values())).numel()
        if any(size % each == 0 for each in (RECORDED.tokens, RECORDED.atoms, 32 * RECORDED.windows)):
            lines[as_line(call)] = None
        return route_of(operation, call, **keywords)

    with as_on_a_gpu(), mock.patch.object(passes, "route_of", noting), tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        watch.start({}, mock.Mock())
        globals()[tool]()
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    file_of(sys.argv[1]).write_text(recorded(sys.argv[1]))
