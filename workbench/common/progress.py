"""In a notebook, no long call is silent."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the next step."""
    if "ipykernel" not in sys.modules:
        yield lambda _: None
        return
    from workbench.reports.session.ticker import Ticker  # it imports IPython, which a script should not wait for

    with contextlib.closing(Ticker(text)) as ticker:
        yield ticker.rename
