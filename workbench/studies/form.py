"""`workbench.form`: a notebook's parameters as a form in JupyterLab."""

import functools
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import ipywidgets

from workbench.common.errors import InputError
from workbench.common.progress import is_interactive
from workbench.common.shipped import records_folder
from workbench.reports.logs.reader import is_log
from workbench.reports.session.forms import Form


def form(notebook: str, namespace: MutableMapping[str, Any]) -> ipywidgets.Widget | None:
    """Return a form that sets a notebook's parameters in `namespace`. In a batch run, return None."""
    return Form(notebook, namespace, functools.partial(_check, notebook)).widget if is_interactive() else None


def _check(notebook: str, name: str, value: Any) -> None:
    """Check a field against the known models, targets, passes or files. The imports are late, as they take seconds."""
    for each in filter(None, value if isinstance(value, list) else [value]):
        if name == "model" and notebook == "texture_conv2d":
            from workbench.compiler.kernels.texture.conv2d import Layer

            Layer.named(each)
        elif name == "model" and not (notebook == "tuning" and is_log(each)):
            from workbench.frontend.models.catalog import require_known

            require_known(each)
        elif name == "target" and each != "hexagon":
            from workbench.compiler.targets.resolving import resolve_target

            resolve_target(each)
        elif name == "without":
            from workbench.compiler import pass_manager, pipelines

            pass_manager.optional_names(each, pipelines.CPU, name)
        elif name in ("records", "history", "runs", "baseline", "logs") and not (
            Path(each).expanduser().exists() or (records_folder() / f"{each}.json").exists()
        ):
            raise InputError(f"{name}: there is no {each}")
