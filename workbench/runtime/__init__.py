"""A compiled program, its folder and its check. It needs TVM and numpy, and no compiler or model library."""

import os

# TVM catches an error of its own while it is imported, and the C++ backtrace for it takes most of a second.
if "TVM_TRACEBACK_LIMIT" not in os.environ:
    os.environ["TVM_TRACEBACK_LIMIT"] = "0"
    try:
        import tvm  # noqa: F401
    finally:
        del os.environ["TVM_TRACEBACK_LIMIT"]

from workbench.runtime import cuda

cuda.set_up()
