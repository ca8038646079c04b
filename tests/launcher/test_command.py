"""The command gets what it would get without the launcher."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from trinorm.cli import app, run
from trinorm.ops.arguments import check_memory, check_precision
from trinorm.runtime.backend import BACKENDS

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
    # The compiler imports tabulate at exit, which makes Python forget the interrupt. Patching may load it, as here.
    pytest.importorskip("tabulate")
    with launch.start(launch.write("job.py", f"import torch._dynamo; {program}")) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        process.wait(timeout=120)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert errors.index("KeyboardInterrupt") < errors.index("trinorm: Ran fused: ")
    assert re.search(r"(layer_norm|LayerNorm) \(3 calls\)", errors)


@pytest.mark.parametrize("handler", ["lambda number, frame: stop()", "lambda *_: stop()"])
def test_what_a_signal_handler_raises_during_patching_reaches_the_program(launch, handler):
    program = f"""
        import signal
        from models import *
        from trinorm.launcher import watch

        def stop():
            raise TimeoutError("the time limit")

        signal.signal(signal.SIGALRM, {handler})
        watch.patch = lambda model, **options: signal.raise_signal(signal.SIGALRM)
        Model()()
    """
    _, errors = launch(launch.write("job.py", program), status=1)
    assert "\nTimeoutError: the time limit" in errors and "could not patch" not in errors


def test_killed_commands_leave_no_pile_of_folders_and_a_running_one_keeps_its_own(launch):
    waiting = "import os, sys; os.execv(sys.executable, [sys.executable, '-c', 'print(flush=True); input()'])"
    with launch.start(sys.executable, "-c", waiting) as running:
        running.stdout.readline()
        [its_own] = launch.ledgers()
        for ending in ("os._exit(0)", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 9)"):
            with launch.start(sys.executable, "-c", f"import os; {ending}") as killed:
                killed.wait(timeout=60)
            assert len(launch.ledgers()) == 2 and its_own in launch.ledgers()
        running.communicate("\n", timeout=60)
    assert launch(sys.executable, "-c", "print('clean')")[0] == "clean\n"


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.8", "3.9"])
def test_an_old_python_runs_unpatched_with_its_own_startup_file(launch, version):
    launch.environment["PYENV_VERSION"] = version
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], env=launch.environment, capture_output=True).returncode:
        pytest.skip(f"needs python{version}")
    assert launch(python, "-B", "-c", "print('alone')") == ("alone\n", "")
    (launch.folder / "site").mkdir()
    launch.write("site/sitecustomize.py", "print('its own')")
    launch.write("site/torch.py", "")
    launch.environment["PYTHONPATH"] = str(launch.folder / "site") + os.pathsep + launch.environment["PYTHONPATH"]
    output, errors = launch(python, "-B", "-c", "import torch")
    assert output == "its own\n" * 2
    assert errors.endswith("ran unpatched, because trinorm needs Python 3.10 or later\n") and errors.count("\n") == 1


def test_the_launcher_itself_loads_neither_torch_nor_the_package(launch):
    launch.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.split("|")[-1].strip() for line in launch("--precision", "bfloat16", "true")[1].splitlines()}
    assert "typer" in imported and not imported & {"torch", "trinorm"}


def test_its_choices_are_the_librarys():
    assert run.CHOICES["TRINORM_BACKEND"] == ("auto", *BACKENDS)
    for name, check in (("precision", check_precision), ("memory", check_memory)):
        with pytest.raises(ValueError) as refusal:
            check("other")
        assert re.findall(r"'(\w+)'", str(refusal.value)) == ["other", *run.CHOICES[name]]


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
