"""The fork server's process. It imports TVM once, and then forks a worker for each request."""

import contextlib
import importlib
import resource
import sys
from multiprocessing.connection import Connection

descriptor, with_torch = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if not with_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM imports it if it can, which takes seconds
importlib.import_module("tvm")
with Connection(descriptor) as parent, contextlib.suppress(EOFError, OSError):
    while True:
        function, arguments = parent.recv()
        parent.send(function(parent, *arguments))
