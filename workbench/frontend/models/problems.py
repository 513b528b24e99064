"""Reads a Python file in KernelBench's form: a class `Model`, `get_init_inputs()` and `get_inputs()`."""

import contextlib
import runpy
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from workbench.common.errors import InputError, first_line
from workbench.frontend.models.memory import require_fits
from workbench.frontend.models.networks import Built
from workbench.runtime.signature import as_call

NAMES = "Model", "get_init_inputs", "get_inputs"


def read_problem(path: Path, seed: int = 0) -> Built:
    """Run the file, and return its model, in evaluation mode, with its inputs."""
    with torch.random.fork_rng(), _naming_the_line(path):
        torch.manual_seed(seed)
        defined = runpy.run_path(str(path), run_name=__name__)  # torch.compile imports a function's module by name
        if missing := [name for name in NAMES if not callable(defined.get(name))]:
            raise InputError(f"model: {path} must define {', '.join(NAMES)}, and it lacks {missing[0]}")

        def build() -> Built:
            module: Any = defined["Model"](*as_call(defined["get_init_inputs"]())[0])
            if not isinstance(module, torch.nn.Module):
                raise InputError(f"model: the class Model in {path} must be a torch.nn.Module")
            return module.eval(), list(as_call(defined["get_inputs"]())[0])

        require_fits(f"model: {path}", build)
        return build()


@contextlib.contextmanager
def _naming_the_line(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a user's file may raise anything
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        where = f"{path}, line {lines[-1]}," if lines else path
        raise InputError(f"model: {where} fails with {type(error).__name__}: {first_line(error)}") from error
