"""Text as people save it, and progress outside a notebook."""

import contextlib
import os
import termios

import pytest

from workbench.common.files import decoded
from workbench.common.progress import progress


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_unchanged_however_it_was_saved(encoding, caplog):
    text = "layout,time\r\n" + "rows,1\r\n" * 10_000 + "größe €,2 µs\r\n"
    assert (decoded(text.encode(encoding)), decoded(b""), caplog.text) == (text, "", "")


def test_a_terminal_sees_a_long_step(monkeypatch):
    reading, writing = os.openpty()
    termios.tcsetwinsize(writing, (24, 80))
    monkeypatch.setattr("workbench.common.progress.QUIET_SECONDS", 0)
    with (
        os.fdopen(writing, "w") as terminal,
        contextlib.redirect_stderr(terminal),
        progress("Compiling", in_terminals=True),
    ):
        assert b"Compiling: 00:00 so far" in os.read(reading, 100)
    os.close(reading)


def test_a_script_sees_progress_only_where_it_is_asked_for(capsys):
    with progress("Compiling") as step:
        step("1 of 1 kernels", 1, 1)
    assert capsys.readouterr() == ("", "")
    with progress("Tuning", in_scripts=True), progress("Searching") as step:
        for done in (1, 2, 3):
            step(f"{done} of 3 trials", done, 3)
    out, err = capsys.readouterr()
    assert (out, "\r" in err, err.count("3 of 3 trials")) == ("", False, 1)
