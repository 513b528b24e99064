"""Finds the notebooks and parameter files: inside an installed package, or beside it in a checkout."""

from pathlib import Path

from workbench.common.files import write_atomically

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def notebook_path(name: str) -> Path:
    return _ROOT / "notebooks" / f"{name}.ipynb"


def lay_out(folder: Path) -> list[Path]:
    """Copy the notebooks and parameter files for editing. Files that are already there stay as they are."""
    sources = [*_ROOT.glob("notebooks/*.ipynb"), *_ROOT.glob("parameters/*/*.yaml")]
    copies = {source: folder / source.relative_to(_ROOT) for source in sorted(sources)}
    new = {source: copy for source, copy in copies.items() if not (copy.exists() or copy.is_symlink())}
    for source, copy in new.items():
        write_atomically(copy, source.read_bytes())
    return list(new.values())


def records_folder() -> Path:
    return _ROOT / "parameters" / "records"


def parameters_path(notebook: str, name: str) -> Path:
    return _ROOT / "parameters" / notebook / f"{name}.yaml"
