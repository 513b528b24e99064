import os
import signal

import pytest

import workbench

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def open_run(tmp_path):
    """Opens a run without a notebook, for driving a study directly."""
    yield lambda notebook, **values: workbench.Run(notebook, {"out": str(tmp_path / "run"), "rounds": 3} | values)
    if workbench.Run._open:
        workbench.Run._open.finish([])
