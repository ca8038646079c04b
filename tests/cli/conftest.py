import json

import pytest
from support.toy_operation import DOUBLE, world
from typer.testing import CliRunner

from trinorm.cli import app, common

__all__ = ["world"]


@pytest.fixture
def trinorm():
    """Runs a command, checks its exit status, and gives its result: parsed, if JSON was asked for."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture
def toy(world, monkeypatch):
    """The world of the toy operation, as the command line sees it."""
    for command in ("tune", "cache"):
        monkeypatch.setattr(f"trinorm.cli.{command}.OPERATIONS", [DOUBLE])
    monkeypatch.setattr(common, "current_gpu", lambda: world.facts)
    return world


@pytest.fixture
def no_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(common, "current_gpu", lambda: None)
