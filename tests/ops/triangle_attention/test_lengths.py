"""A server meets a new length with each request, and must not compile for it."""

import json
import os
import subprocess
import sys


def test_after_three_lengths_no_other_needs_a_kernel():
    # Interpreted kernels do not say what they are specialized on.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    known, added = json.loads(
        subprocess.check_output([sys.executable, "-m", "support.attention_lengths"], env=environment)
    )
    assert known >= 8 and added == []
