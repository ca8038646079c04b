import os
import re
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_training.py"


def test_torchrun_starts_it_and_the_loss_falls(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", EXAMPLE, "--length=9", "--device=cpu"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "TRINORM_BACKEND": "torch"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 ranks on cpu; the first holds (1, 5, 9, 128)" in done.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 5 and losses == sorted(set(losses), reverse=True)
