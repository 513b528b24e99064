"""Only listed files are replaced or removed, and a replacement is all or nothing."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import released

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.folders import Folder
from workbench.compiler.options import CODE, RELAX, Dump

OLD = {"both": "old", "old/only": "old", "sub/both": "old"}
NEW = {"both": "new", "new/only": "new", "sub/both": "new"}
MINE = {"notes": "mine", "old/notes": "mine", ".git/config": "mine"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def replace(folder, files):
    with Folder(folder, "site").replacing() as draft:
        put(draft, files)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".workbench-"))
    return {path.relative_to(folder).as_posix(): path.read_text(errors="replace") for path in files}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", [kill, interrupt, fill_the_disk])
def test_a_fault_at_any_step_leaves_the_old_files_or_the_new(fault, tmp_path):
    def faulty(call, steps):
        return lambda *arguments, **options: fault() if next(steps) == step else call(*arguments, **options)

    outcomes = []
    for step in itertools.count():
        replace(folder := tmp_path / str(step), OLD)
        put(folder, MINE)
        if not (child := os.fork()):
            steps = itertools.count()
            for name in ("rename", "replace", "unlink"):
                setattr(os, name, faulty(getattr(os, name), steps))
            with contextlib.suppress(BaseException):
                replace(folder, NEW)
            os._exit(next(steps) > step)
        was_struck = os.waitpid(child, 0)[1]
        if fault is kill:
            Folder(folder, "site").finish_replacing()
        outcomes.append({name: text for name, text in contents(folder).items() if not name.startswith(".draft")})
        assert outcomes[-1] in (OLD | MINE, NEW | MINE)
        replace(folder, {"last": "last"})
        assert contents(folder) == {"last": "last"} | MINE
        if not was_struck:
            break
    assert (outcomes[0], outcomes[-1], len(outcomes) > 5) == (OLD | MINE, NEW | MINE, True)


def test_a_file_that_the_user_wrote_or_changed_is_theirs(tmp_path):
    replace(tmp_path, OLD)
    for name, message in (("new/only", "is not the workbench's"), ("both", "has changed"), ("new", "is a file")):
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        put(tmp_path, {name: "mine"})
        with pytest.raises(InputError, match=f"{name} {message}"):
            replace(tmp_path, NEW)
        assert contents(tmp_path) == OLD | {name: "mine"}
        (tmp_path / name).unlink()
        put(tmp_path, OLD)
    put(tmp_path, {"old/only": "mine"})
    replace(tmp_path, NEW)
    assert contents(tmp_path) == NEW | {"old/only": "mine"}


def test_nothing_reaches_outside_and_a_link_stays_one(tmp_path):
    put(outside := tmp_path / "outside", {"both": "mine"})
    (tmp_path / "real").mkdir()
    (site := tmp_path / "site").symlink_to("real")
    (site / "sub").symlink_to(outside)
    (site / "link").symlink_to(outside / "both")
    names = ["../outside/both", str(outside / "both"), "sub/both", "link", "", "\0"]
    (site / ".workbench-site").write_text("".join(json.dumps([name, []]) + "\n" for name in names) + '["cut')
    with pytest.raises(InputError, match="through a link"):
        replace(site, NEW)
    replace(site, {"page": "new"})
    assert (contents(outside), site.is_symlink(), (site / "link").is_symlink()) == ({"both": "mine"}, True, True)
    assert (tmp_path / "real" / "page").read_text() == "new"


def test_an_open_folder_lists_plain_writes_and_guards_the_users_files(tmp_path):
    put(tmp_path, {"trials.csv": "mine"})
    with Folder(tmp_path, "search"):
        write_atomically(tmp_path / "best" / "records", "ours")
        with pytest.raises(InputError, match=r"trials\.csv is not the workbench's"):
            write_atomically(tmp_path / "trials.csv", "ours")
    write_atomically(tmp_path / "later", "mine")
    put(tmp_path, {"best/.records.0123abcd.tmp": "left by a kill"})
    with Folder(tmp_path, "search") as folder:
        folder.remove(list(contents(tmp_path)))
    assert contents(tmp_path) == {"trials.csv": "mine", "later": "mine"}


def test_an_export_without_a_listing_is_replaced_but_another_tools_is_not(tmp_path):
    export = released("4d36ad1", tmp_path) / "tuning" / "library"
    put(export, mine := {"kernels.cu": "mine", "graph.pt2": "mine"})
    with Folder(export, "export").replacing() as draft:
        put(draft, {"program.json": "new"})
    assert contents(export) == mine | {"program.json": "new"}
    put(other := tmp_path / "other", {"program.json": "{}"})
    with pytest.raises(InputError, match="not an exported program"):
        Folder(other, "export").require_ours_or_empty("an exported program")


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_dump_replaces_only_an_earlier_dump(has_listing, tmp_path):
    def dump(*steps):
        writer = Dump(tmp_path)
        for step in steps:
            writer.write(step, CODE if step == "generated" else RELAX, step)

    put(tmp_path, mine := {"20_best.code.txt": "mine"})
    dump("imported", "fused", "generated")
    if not has_listing:
        (tmp_path / ".workbench-dump").unlink()
    dump("imported", "generated")
    assert contents(tmp_path) == mine | {"00_imported.relax.py": "imported", "01_generated.code.txt": "generated"}


def test_files_that_threads_write_at_once_are_all_listed(tmp_path):
    names = [f"{number}.txt" for number in range(400)]
    with Folder(tmp_path, "run"), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_atomically(tmp_path / name, "ours"), names))
    assert sorted(Folder(tmp_path, "run").listed) == sorted(names)
