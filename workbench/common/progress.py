"""Progress in a notebook, drawn by tqdm. A script sees none, unless a step asks for it.

    with progress("Tuning") as step:
        for done in range(1, 101):
            ...
            step(f"{done} of 100 trials", done, 100)

JupyterLab and terminals get one line that is redrawn, and wiped at the end unless it has a bar.
A batch run gets a plain line now and then.
"""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from html import escape
from typing import Any, Protocol

from tqdm import tqdm

QUIET_SECONDS = 2  # JupyterLab does not show a step that is shorter
REDRAW_SECONDS, LINE_SECONDS, BATCH_SECONDS = 0.5, 5, 30
PROGRESS_TYPE = "application/vnd.workbench.progress"  # marks an output that a report leaves out


class Step(Protocol):
    def __call__(self, text: str, done: int = 0, total: int | None = None) -> None:
        """Change the text. With a `total`, also show a bar with the time remaining."""


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def is_interactive() -> bool:
    """Return whether a person runs this cell. JupyterLab lets a cell ask for input, and papermill does not."""
    kernel = _kernel()
    return kernel is not None and bool(kernel.get_parent("shell").get("content", {}).get("allow_stdin"))


class _Lines(tqdm):
    """Prints each state on a line of its own."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes an empty message to wipe the bar
            print(self, file=self.fp, flush=True)


class _Output(tqdm):
    """Redraws an output of the cell. A carriage return could not reach a line that other outputs have followed."""

    _handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        text = str(self) if msg is None else msg
        data = {"text/html": f"<pre>{escape(text)}</pre>" if text else "<span></span>", PROGRESS_TYPE: text}
        if self._handle:
            self._handle.update(data, raw=True)
        elif text:
            self._handle = display(data, raw=True, display_id=True)


class Progress:
    """Shows the current step and its seconds until it is closed. A thread keeps the seconds running."""

    current: "Progress | None" = None

    def __init__(self, text: str = "Working") -> None:
        self._file: Any = sys.stdout if _kernel() else sys.stderr
        self._is_live = is_interactive() if _kernel() else self._file.isatty()
        self._kind: Any = tqdm if self._is_live else _Lines
        if is_interactive():
            self._file, self._kind = io.StringIO(), _Output
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._bar = tqdm(disable=True)
        self.begin(text)
        Progress.current = self
        threading.Thread(target=self._tick, daemon=True).start()

    def begin(self, text: str = "Working", done: int = 0, total: int | None = None) -> None:
        """Start a new step, whose seconds count from zero. What a resumed run has `done` is left out of the rate."""
        options: dict[str, Any] = {"file": self._file, "position": 0, "miniters": 0, "smoothing": 0, "leave": False}
        if not total:
            options |= {"bar_format": "{desc}: {elapsed} so far"}
            options |= {"delay": QUIET_SECONDS if self._is_live else BATCH_SECONDS}
        elif self._is_live:
            options |= {
                "bar_format": "{desc} |{bar:25}| {elapsed} so far, {remaining} left",
                "leave": True,
                "ascii": False,
            }
        else:
            options |= {"bar_format": "{desc}: {elapsed} so far, {remaining} left", "mininterval": LINE_SECONDS}
        with self._lock:
            self._bar.close()
            self._bar = self._kind(desc=text, initial=done, total=total, ncols=200 if _kernel() else None, **options)

    def step(self, text: str, done: int = 0, total: int | None = None) -> None:
        with self._lock:
            if total != self._bar.total or done < self._bar.n:
                self.begin(text, done, total)
            self._bar.set_description_str(text, refresh=False)
            is_shown = done == self._bar.n or self._bar.update(done - self._bar.n)
            if done == total and not is_shown:
                self._bar.refresh()
        if done == total:  # ends the bar's line, so that later output starts on a new one
            self.begin()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._bar.close()
        if Progress.current is self:
            Progress.current = None

    def _tick(self) -> None:
        while not self._closed.wait(REDRAW_SECONDS if self._is_live else BATCH_SECONDS):
            with self._lock:
                self._bar.update(0)


@contextlib.contextmanager
def progress(text: str, in_scripts: bool = False, in_terminals: bool = False) -> Iterator[Step]:
    """Show `text` with the seconds so far, once the block has taken long. Yields a function that updates it.

    Inside another such block, or a cell of a run, the outer text stays and only a bar is shown.
    With `in_scripts`, a script sees it too, on stderr. With `in_terminals`, it does if that is a terminal.
    """
    outer = Progress.current
    if outer is None and (in_scripts or _kernel() or (in_terminals and sys.stderr and sys.stderr.isatty())):
        with contextlib.closing(Progress(text)) as shown:
            yield shown.step
        return

    def step(text: str, done: int = 0, total: int | None = None) -> None:
        if outer and total:
            outer.step(text, done, total)

    yield step
