"""Writes the calls of a patched tool's prediction to trinorm/launcher/precompile/. Run it when they have changed:

python tests/launcher/record_calls.py boltz
"""

import contextlib
import os
import sys
from unittest import mock

import torch

# What CUDA's autocast does and the CPU's does not. trinorm reads this when it is imported.
torch.library.register_autocast("aten::layer_norm", "cpu", torch.float32)

import trinorm  # noqa: E402
from trinorm.bench.case import Draw  # noqa: E402
from trinorm.bench.suites import boltz_model  # noqa: E402
from trinorm.launcher.precompile.calls import RECORDED, as_line, file_of  # noqa: E402
from trinorm.runtime.plan import passes  # noqa: E402

CPU = torch.device("cpu")


def boltz():
    model = boltz_model.random_model(boltz_model._sizes(384, 128, 128, lambda layers: min(layers, 2)), CPU)
    trinorm.patch(model)
    batch = boltz_model.features(RECORDED.tokens, RECORDED.sequences, Draw(CPU))
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        model(batch, recycling_steps=0, num_sampling_steps=2, max_parallel_samples=5, run_confidence_sequentially=True)


@contextlib.contextmanager
def as_on_a_gpu():
    """The tools turn autocast on and off for CUDA alone. The references stand in for the kernels."""
    begin = torch.autocast.__init__

    def on_cpu(self, device_type, *args, **kwargs):
        begin(self, "cpu", *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", on_cpu),
        mock.patch.dict(os.environ, TRINORM_BACKEND="torch"),
    ):
        yield


def recorded(tool):
    lines, route_of = {}, passes.route_of

    def noting(operation, call, **keywords):
        lines[as_line(call)] = None
        return route_of(operation, call, **keywords)

    with as_on_a_gpu(), mock.patch.object(passes, "route_of", noting):
        globals()[tool]()
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    file_of(sys.argv[1]).write_text(recorded(sys.argv[1]))
