"""PyTorch and TVM are imported inside the fixtures, because the process that starts pytest's workers needs neither."""

import functools
import os
import runpy
import signal
import typing
from pathlib import Path

import pytest

STARTUP = Path(__file__).with_name("startup")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["TVM_TRACEBACK_LIMIT"] = "0"  # TVM takes a backtrace on import, which slows each new process
os.environ["POCL_EXTRA_BUILD_FLAGS"] = "-cl-opt-disable"  # PoCL would spend most of an OpenCL test optimising
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
runpy.run_path(str(STARTUP / "sitecustomize.py"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    from workbench.compiler import pass_manager

    pass_manager.ALWAYS_VERIFY = True


@pytest.fixture(autouse=True, scope="session")
def operators_listed_once():
    """Each decomposition lists PyTorch's operators again, and builds the same type annotations for each of them."""
    from torch import _ops
    from torch._export import utils

    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    _ops.Callable = typing.Callable  # this one caches them


@pytest.fixture
def open_run(tmp_path):
    """Opens a run without a notebook, for driving a study directly."""
    from workbench import Run

    yield lambda notebook, **values: Run(notebook, {"out": str(tmp_path / "run"), "rounds": 3} | values)
    if Run._latest:
        Run._latest._close()


@pytest.fixture(scope="session")
def quick(tmp_path_factory, worker_id):
    """Takes a notebook's name, and returns the folder and the results of its quick run."""
    from quick_runs import quick_run

    base = tmp_path_factory.getbasetemp()
    (home := (base if worker_id == "master" else base.parent) / "quick").mkdir(exist_ok=True)
    return functools.partial(quick_run, home=home)


@pytest.fixture
def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5)).eval()


@pytest.fixture
def image():
    import torch

    return torch.randn(2, 3, 8, 8)


@pytest.fixture(scope="session")
def opencl_driver():
    from helpers import needs

    from workbench.lab.devices.opencl.drivers import reason_no_device

    needs(not reason_no_device(), "an OpenCL driver")
