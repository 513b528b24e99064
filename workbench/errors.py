"""Failures that users can act on."""

import re


class InputError(ValueError):
    """A parameter, file or model that cannot be used. The command line exits with 2."""


class CheckError(RuntimeError):
    """A program's output differs from its reference, or the reference proves nothing."""


class RunError(RuntimeError):
    """A run that produced no usable result. The command line exits with 1."""


class TrackerError(RunError):
    """An RPC tracker, or every device with the run's key, is gone. The run stops, and can be resumed."""


class LimitError(RuntimeError):
    """A program asks for more than its device has. Its row is `skipped`."""


def first_line(error: BaseException | str) -> str:
    """The cause of an error, short enough for a table cell."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # PyTorch colours its messages
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
