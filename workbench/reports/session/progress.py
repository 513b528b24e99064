"""Progress with the time remaining: lines of text in a batch run, a bar and a live plot in JupyterLab."""

import time
from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING, Any

from IPython import get_ipython
from IPython.display import display

from workbench.reports.pages.pages import image_html

if TYPE_CHECKING:
    from workbench.reports.plots.theme import Plot

LINE_SECONDS, PLOT_SECONDS = 5, 4


def is_interactive() -> bool:
    """JupyterLab lets a cell ask for input, and papermill does not."""
    return bool(getattr(getattr(get_ipython(), "kernel", None), "_allow_stdin", False))


class Progress:
    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None  # a resumed run starts part of the way
        self._shown_at = -float("inf")
        self._widgets: tuple[Any, Any, Any] | None = None

    def update(self, text: str, done: int, total: int, plot: "Callable[[], Plot | None] | None") -> None:
        now = time.monotonic()
        started, done_before = self._first = self._first or (now, done)
        if done_before < done < total:
            left = (now - started) / (done - done_before) * (total - done)
            text += f", about {left:.0f} s left" if left < 120 else f", about {left / 60:.0f} min left"
        interactive = is_interactive()
        due = done == total or now - self._shown_at > (PLOT_SECONDS if interactive else LINE_SECONDS)
        if interactive:
            self._show(text, done, total, plot if due else None)
        elif due:
            print(text, flush=True)
        if due:
            self._shown_at = time.monotonic()

    def _show(self, text: str, done: int, total: int, plot: "Callable[[], Plot | None] | None") -> None:
        import ipywidgets

        if self._widgets is None:
            self._widgets = bar, label, picture = ipywidgets.IntProgress(), ipywidgets.HTML(), ipywidgets.HTML()
            display(ipywidgets.VBox([ipywidgets.HBox([bar, label]), picture]))
        bar, label, picture = self._widgets
        bar.max, bar.value, label.value = total, done, escape(text)
        if plot and (drawn := plot()):
            picture.value = image_html(drawn.png(), drawn.title)
