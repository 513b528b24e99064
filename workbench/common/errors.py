"""Failures that users can act on."""

import contextlib
import re
from collections.abc import Iterator
from enum import StrEnum


class InputError(ValueError):
    """A parameter, file or model that cannot be used. The command line exits with 2."""


class NoDeviceError(InputError):
    """This machine has nothing that runs a target's code. It can still be built."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"target: {self.reason}"


class CheckError(RuntimeError):
    """A program's output differs from its reference, or the reference proves nothing."""


class RunError(RuntimeError):
    """A run that produced no usable result. The command line exits with 1."""


class TrackerError(RunError):
    """An RPC tracker, or every device with the run's key, is gone. The run stops, and can be resumed."""


class UndecidedError(RunError):
    """A comparison that can neither show a regression nor rule one out. The command line exits with 3."""


class LimitError(RuntimeError):
    """A program asks for more than its device has. Its row is `skipped`."""


class Cause(StrEnum):
    """Why a program or a trial failed, as `trials.csv` has it."""

    BUILD = "build"
    WRONG = "wrong"
    LIMIT = "limit"
    INPUT = "input"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"

    @classmethod
    def of(cls, error: Exception) -> "Cause":
        kinds = {CheckError: cls.WRONG, LimitError: cls.LIMIT, InputError: cls.INPUT}
        return next((cause for kind, cause in kinds.items() if isinstance(error, kind)), cls.ERROR)


def first_line(error: BaseException | str) -> str:
    """Return the cause of an error, short enough for a table cell."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # PyTorch colours its messages
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__


@contextlib.contextmanager
def as_input_error(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn these kinds of error into an InputError that gives the prefix and the cause. An InputError stays as is."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{prefix}: {first_line(error)}") from error
