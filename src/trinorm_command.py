"""The `trinorm` program.

It lies outside the package, whose import takes torch's seconds. `trinorm run` needs neither: it only starts a command.
"""

import importlib.util
import os
import runpy
import sys
from typing import Any


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        package: Any = importlib.util.find_spec("trinorm")
        runpy.run_path(os.path.join(os.path.dirname(package.origin), "cli", "run.py"))["main"](sys.argv[2:])
    else:
        importlib.import_module("trinorm.cli").main()


if __name__ == "__main__":
    main()
