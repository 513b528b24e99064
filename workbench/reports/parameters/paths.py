"""JupyterLab starts a kernel in notebooks/, while people think of paths from the project's folder."""

from pathlib import Path
from typing import Any, TypeVar

from workbench.reports.parameters.declarations import Common

INPUTS = ("model", "records", "calibration", "text", "history", "runs", "logs")
P = TypeVar("P", bound=Common)


def with_full_paths(parameters: P) -> P:
    """They then mean the same from any folder. A relative one is looked for here, and then in the project's."""
    project = Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()

    def full(name: str, is_output: bool = False) -> str:
        places = [(folder / Path(name).expanduser()).resolve() for folder in (Path.cwd(), project)]
        # A bare word is a network's name or shipped records, unless it is a run.
        is_path = bool(Path(name).suffix) or "/" in name
        found = next(
            (each for each in places if each.exists() and (is_path or is_output or (each / "run.json").exists())), None
        )
        return str(found or (places[not name.startswith("..")] if is_output else name))

    changes: dict[str, Any] = {"out": full(parameters.out, is_output=True)} if parameters.out else {}
    for key in INPUTS:
        if value := getattr(parameters, key, None):
            changes[key] = list(map(full, value)) if isinstance(value, list) else full(value)
    return parameters.model_copy(update=changes)
