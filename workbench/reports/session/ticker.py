"""Says how long the current step has taken, so that no long one is silent."""

import threading
import time

from workbench.reports.session.progress import is_interactive

QUIET_SECONDS, BATCH_SECONDS = 2, 30


class Ticker:
    """In JupyterLab it counts on one line, and wipes that when the step ends. A batch run gets a line now and then."""

    _current: "Ticker | None" = None  # one inside another has nothing to add

    def __init__(self, text: str) -> None:
        self._text, self._since, self._shown = text, time.monotonic(), ""
        self._stopped, self._lock, self._is_live = threading.Event(), threading.Lock(), is_interactive()
        if Ticker._current is None:
            Ticker._current = self
            threading.Thread(target=self._tick, daemon=True).start()

    def begin(self, text: str) -> None:
        with self._lock:
            self._show("")
            self._text, self._since = text, time.monotonic()

    def rename(self, text: str) -> None:
        """The count goes on."""
        self._text = text

    def close(self) -> None:
        self._stopped.set()
        self.begin("")
        if Ticker._current is self:
            Ticker._current = None

    def _tick(self) -> None:
        while not self._stopped.wait(0.5 if self._is_live else BATCH_SECONDS):
            with self._lock:
                seconds = time.monotonic() - self._since
                if self._text and seconds > (QUIET_SECONDS if self._is_live else BATCH_SECONDS):
                    self._show(f"{self._text}: {seconds:.0f} s so far")

    def _show(self, line: str) -> None:
        if self._is_live and line != self._shown:
            print(f"\r{line:{len(self._shown)}}", end="" if line else "\r", flush=True)
        elif line and not self._is_live:
            print(line, flush=True)
        self._shown = line
