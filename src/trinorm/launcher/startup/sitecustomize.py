"""Python runs this at its start, in every process of a command, because `trinorm run` puts this folder on PYTHONPATH.

A command may start any Python, so this file keeps to what 2.7 understands.
"""

import atexit
import os
import sys

_HERE = os.path.dirname(__file__)
_TOO_OLD = "trinorm: " + sys.executable + " ran unpatched, because trinorm needs Python 3.10 or later\n"

try:
    if "TRINORM_RUN" in os.environ and sys.version_info >= (3, 10):
        from importlib.machinery import SourceFileLoader

        _process = type(sys)("trinorm_run")
        _process.__file__ = os.path.join(os.path.dirname(_HERE), "process.py")
        SourceFileLoader(_process.__name__, _process.__file__).exec_module(_process)
        _process.join()
    elif "TRINORM_RUN" in os.environ:
        atexit.register(lambda: "torch" in sys.modules and sys.stderr.write(_TOO_OLD))
finally:
    # The installation may have a file of this name, which ours hides.
    sys.path[:] = [_folder for _folder in sys.path if _folder != _HERE]
    _ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _ours)
