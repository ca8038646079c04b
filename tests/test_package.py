"""The package as a user gets it: imported in a new process, and installed outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = (sys.executable, "-m", "pip", "--quiet")
# The build tools and the dependencies are those of this environment, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")

WATCHED_IMPORT = """
import os, sys, torch

def refuse(*arguments):
    raise AssertionError("the import touched CUDA")

def watch(event, arguments):
    opens_data = event == "open" and not str(arguments[0]).endswith((".py", ".pyc"))
    if opens_data or event in ("os.mkdir", "subprocess.Popen"):
        touched.append((event, arguments[0]))

touched, loaded = [], set(sys.modules)
torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = refuse
sys.addaudithook(watch)
import trinorm
assert not touched, touched
heavy = {"triton", "torch._dynamo", "typer", "rich", "matplotlib"} & (set(sys.modules) - loaded)
assert not heavy, heavy
"""

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, trinorm
from trinorm.cli import main

x = torch.randn(4, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
y, expected = trinorm.layer_norm(x, (8,)), torch.nn.functional.layer_norm(x, (8,))
torch.testing.assert_close(y, expected)
torch.testing.assert_close(*(torch.autograd.grad(result[:, 0].sum(), x) for result in (y, expected)))
if not x.is_cuda:
    sys.argv[1:] = ["bench", "--quick"]
    main()
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_import_is_silent_and_touches_neither_cuda_nor_the_disk(tmp_path):
    done = run(sys.executable, "-B", "-c", WATCHED_IMPORT, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("", "")


def test_it_works_without_triton(tmp_path, device):
    if device.type == "cuda":
        run(sys.executable, "-c", WITHOUT_TRITON, cwd=tmp_path)
    done = run(sys.executable, "-c", WITHOUT_TRITON, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "not a kernel speed" in done.stdout
    assert not done.stderr.strip()


def built_wheel(folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT, cwd=folder)
    [wheel] = folder.glob("*.whl")
    source = ROOT / "src"
    files = {path for pattern in ("*.py", "*.json", "*.jsonl", "py.typed") for path in source.rglob(pattern)}
    with zipfile.ZipFile(wheel) as archive:
        assert {path.relative_to(source).as_posix() for path in files} <= set(archive.namelist())
    return wheel


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_the_benchmark(source, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, source(tmp_path), cwd=tmp_path)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    found = run(sys.executable, "-c", "import importlib.util as u; print(u.find_spec('trinorm').origin)", **outside)
    assert Path(found.stdout.strip()).is_relative_to(site)
    name, version = run(site / "bin" / "trinorm", "--version", **outside).stdout.split()
    assert (site / f"{name}-{version}.dist-info").is_dir()
    assert run(site / "bin" / "trinorm", "run", "echo", "launched", **outside).stdout == "launched\n"
    done = run(site / "bin" / "trinorm", "bench", "--quick", "--json", "figures.json", **outside)
    assert "not a kernel speed" in done.stdout
    [row] = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [(cell["contender"], cell["status"]) for cell in row["cells"]] == [("trinorm", "ok"), ("eager", "ok")]
