"""A server meets a new length with each request, and must compile next to nothing for it."""

import json
import os
import subprocess
import sys


def test_after_three_lengths_a_prediction_needs_at_most_two_kernels_and_the_other_layouts_none():
    # Interpreted kernels do not say what they are specialized on.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    prediction, others = json.loads(subprocess.check_output([sys.executable, "-m", "support.lengths"], env=environment))
    assert prediction["known"] > 40 and max(map(len, prediction["added"].values())) <= 2, prediction
    assert others["known"] > 20 and not any(others["added"].values()), others
