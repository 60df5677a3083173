"""On PYTHONPATH, it brings the probe into each Python that a workload starts. Any Python 3 can read it."""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, folders: "list[str]") -> "object | None":
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]
_load("sitecustomize", sys.path)  # the one that this hides
if sys.version_info >= (3, 9) and "ZEROMATRIX_FOLLOWING" in os.environ:
    _launch = vars(_load("launch", [os.path.dirname(os.path.dirname(_here))]))
    _launch["register_packages"]()
    importlib.import_module(_launch["PACKAGE"] + ".launching.descendants").start()
