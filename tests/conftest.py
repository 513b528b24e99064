import gc
import os
import signal

import pytest
import torch
from helpers import needs
from torch import nn

import workbench
from workbench.compiler import pass_manager
from workbench.lab.devices.opencl.drivers import reason_no_device

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pass_manager.ALWAYS_VERIFY = True
os.environ["TVM_TRACEBACK_LIMIT"] = "0"  # TVM takes a backtrace on import, which slows each new process
os.environ["POCL_EXTRA_BUILD_FLAGS"] = "-cl-opt-disable"  # PoCL would spend most of an OpenCL test optimising
gc.set_threshold(50_000)  # each full collection walks all of PyTorch's and TVM's modules


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def no_iri_grammar(tmp_path_factory):
    """jsonschema builds this optional grammar on import. No notebook needs it, and each process would wait 1.5 s."""
    folder = tmp_path_factory.mktemp("hidden")
    (folder / "rfc3987_syntax.py").write_text("raise ImportError\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def open_run(tmp_path):
    """Opens a run without a notebook, for driving a study directly."""
    yield lambda notebook, **values: workbench.Run(notebook, {"out": str(tmp_path / "run"), "rounds": 3} | values)
    if workbench.Run._latest:
        workbench.Run._latest._close()


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5)).eval()


@pytest.fixture
def image():
    return torch.randn(2, 3, 8, 8)


@pytest.fixture(scope="session")
def opencl_driver():
    needs(not reason_no_device(), "an OpenCL driver")
