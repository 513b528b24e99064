"""The arguments that `workbench.tune` and `kernel.tune` share: those of the search, and the folder `out`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import filelock
from pydantic import AfterValidator, Field

from workbench.common.errors import InputError
from workbench.common.folders import Folder
from workbench.common.validation import Amount
from workbench.lab.search.history import read_history
from workbench.lab.search.options import SearchArguments, SearchOptions, check_options
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.tuning.loop import SearchSettings


class TuningArguments(SearchArguments):
    minutes: Annotated[Amount, Field(gt=0)] | None
    history: list[Path] | Path
    out: Annotated[Path, AfterValidator(Path.expanduser)] | None

    def search_settings(self, strategy: Any) -> SearchSettings:
        """Raises InputError if the strategy is bad, or would ignore one of the options."""
        history = read_history([self.history] if isinstance(self.history, Path) else self.history)
        check_options(strategy, sorted(self.model_fields_set & set(SearchOptions.model_fields)), bool(history))
        return SearchSettings([resolve_strategy(strategy, self)], self.trials, self.seed, self.minutes, history=history)


@contextlib.contextmanager
def search_folder(folder: Path | None) -> Iterator[Path]:
    """Lock the folder of a search, and protect the user's files in it. None stands for a temporary folder."""
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    if (folder / "run.json").exists():
        raise InputError(f"out: {folder} is a notebook's run; name a folder of its own, such as one inside it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"out: another search is using {folder}") from None
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}") from error
    with lock, Folder(folder, "search"):
        yield folder
