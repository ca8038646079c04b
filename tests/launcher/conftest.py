import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import trinorm

MODELS = """
import torch
from torch import nn

X = torch.arange(16.0).view(2, 8)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3))

    def forward(self, x=X):
        for layer in self.layers:
            x = nn.Tanh()(layer(x))
        return x

def is_patched(model):
    return [type(layer[1]) is not nn.LayerNorm for layer in model.layers]
"""


class Launcher:
    def __init__(self, folder, temporary):
        self.folder, self.temporary = folder, temporary
        (folder / "models.py").write_text(MODELS)
        path = os.pathsep.join([str(Path(trinorm.__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
        self.environment = os.environ | {"PYTHONPATH": path, "TMPDIR": temporary}
        self.environment.pop("TRITON_INTERPRET", None)

    def write(self, name, program):
        (self.folder / name).write_text(textwrap.dedent(program))
        return name

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "trinorm_command", "run", *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes)

    def __call__(self, *arguments, status=0, given=""):
        with self.start(*arguments) as process:
            try:
                output, errors = process.communicate(given, timeout=400)
            finally:
                process.kill()
        assert process.returncode == status, output + errors
        assert not self.ledgers()
        return output, errors

    def ledgers(self):
        return list(Path(self.temporary).glob("trinorm-*"))

    @staticmethod
    def closing_lines(errors):
        ours = [line.removeprefix("trinorm: ") for line in errors.splitlines() if line.startswith("trinorm: ")]
        return [line for line in ours if not line.startswith("Compiling kernels")]


@pytest.fixture
def launch(isolated, tmp_path):
    # A loader's worker makes a socket in there, and hangs if its path passes 107 bytes, as one under tmp_path can.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        yield Launcher(tmp_path, temporary)
