"""The command gets what it would get without the launcher."""

import os
import signal
import sys

import pytest
from typer.testing import CliRunner

from trinorm.cli import app

ECHO = """
import sys
print(sys.argv[1:], input(), __name__, "torch" in sys.modules)
print("its own warning", file=sys.stderr)
sys.exit(7)
"""
ARGUMENTS = ["-m", "--help", "--precision", "two words", "--", ""]


@pytest.mark.parametrize("command", [["job.py"], ["-m", "job"], ["console-script"]], ids=" ".join)
def test_arguments_streams_and_status_pass_through(launch, command):
    launch.write("job.py", ECHO)
    programs = launch.folder / "bin"
    programs.mkdir()
    (programs / "console-script").write_text(f"#!{sys.executable}\n{ECHO}")
    (programs / "console-script").chmod(0o755)
    launch.environment["PATH"] += f"{os.pathsep}{programs}"
    output, errors = launch(*command, *ARGUMENTS, status=7, given="typed\n")
    assert output == f"{ARGUMENTS} typed __main__ False\n"
    assert errors.startswith("its own warning\ntrinorm: Ran fused: nothing.")


@pytest.fixture
def interruptible():
    """A shell's background jobs ignore Ctrl-C, and their children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_reaches_the_command_and_the_summary_still_comes(launch, interruptible):
    program = "from models import *; Model()(); print('waiting', flush=True); input()"
    # Torch imports tabulate at exit where it can, and that import makes Python forget the interrupt's exit status.
    launch.write("tabulate.py", "raise ImportError")
    with launch.start(launch.write("job.py", program)) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        process.wait(timeout=120)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert errors.index("KeyboardInterrupt") < errors.index("trinorm: Ran fused: layer_norm (3 calls)")


def test_a_shell_script_gets_default_signals_and_the_installations_own_startup_file(launch):
    (launch.folder / "site").mkdir()
    launch.write("site/sitecustomize.py", "import os; os.environ['SEEN'] = 'seen'")
    launch.environment["PYTHONPATH"] = f"{launch.folder / 'site'}{os.pathsep}{launch.environment['PYTHONPATH']}"
    script = f"yes | head -1; env -u SEEN {sys.executable} -c \"import os; print(os.environ['SEEN'])\""
    assert launch("sh", "-c", script) == ("y\nseen\n", "")


def test_a_python_without_trinorm_runs_unpatched_and_says_so(launch):
    program = "import sys; sys.modules['trinorm'] = None; from models import *; (m := Model())(); print(is_patched(m))"
    output, errors = launch(launch.write("job.py", program))
    assert output == "[False, False, False]\n"
    assert "runs unpatched, because trinorm cannot start in it: ModuleNotFoundError" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["no-such-program", "predict"], 127, "'no-such-program'"),
        (["absent.py"], 127, "'absent.py'"),
        (["--precision", "bf17", "sh"], 2, "'bf17'"),
        (["--memory", "lo", "sh"], 2, "'lo'"),
        (["--precison", "bfloat16", "sh"], 2, "--precison"),
        ([], 2, "COMMAND"),
    ],
)
def test_a_bad_command_or_option_is_named(arguments, status, cause, monkeypatch):
    monkeypatch.setattr(os, "execve", pytest.fail)
    result = CliRunner().invoke(app, ["run", *arguments])
    assert result.exit_code == status
    assert cause in result.output
