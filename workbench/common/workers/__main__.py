"""The fork server's process."""

import contextlib
import importlib
import resource
import sys
from multiprocessing.connection import Connection

descriptor, with_torch = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if not with_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM imports it if it can, which takes seconds
for name in ("pandas", "workbench.lab.races.race", "workbench.lab.trials.runner"):  # none of this starts a thread
    importlib.import_module(name)
importlib.import_module("workbench.compiler.targets.resolving").resolve_target()  # LLVM sets itself up on first use
with Connection(descriptor) as parent, contextlib.suppress(EOFError, OSError):
    while True:
        function, arguments = parent.recv()
        parent.send(function(parent, *arguments))
