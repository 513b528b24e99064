"""Runs first in each Python process under test, and saves it time. `conftest.py` puts this folder on their path."""

import gc
import sys
from importlib.machinery import PathFinder

gc.set_threshold(50_000)  # each full collection walks all of PyTorch's and TVM's modules
sys.modules["rfc3987_syntax"] = None  # jsonschema spends 1.5 s on this optional grammar, which no notebook needs

# These buy precise times, and no test depends on how precise a time is.
SHORTER = {
    "workbench.lab.timing.clock": {"TURN_SECONDS": 0.002},
    "workbench.lab.races.race": {"MIN_PROCESSES": 1, "OPENING_SECONDS": 0, "ROUND_SECONDS": 0.05},
    "workbench.lab.trials.runner": {"QUICK_SECONDS": 0.003, "CAREFUL_SECONDS": 0.01},
    "workbench.lab.tuning.kernels": {"SELECTION_SECONDS": 0.1},
    "workbench.lab.timing.limits": {"PEAK_SECONDS": 0.1, "STREAM_SECONDS": 0.02, "STREAM_BYTES": 2**25},
    "workbench.lab.profiling.timelines": {"MIN_SECONDS": 0.3},
    "workbench.lab.own_kernels.api": {"ROOFLINE_SECONDS": 0.1},
}


class Shortening:
    """Sets those constants when their module is imported, which also reaches a notebook's kernel."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in SHORTER:
            return None
        spec = PathFinder.find_spec(name, path)
        usual = spec.loader.exec_module

        def exec_module(module):
            usual(module)
            module.USUAL = {key: getattr(module, key) for key in SHORTER[name]}  # for a test of these very values
            vars(module).update(SHORTER[name])

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Shortening)
