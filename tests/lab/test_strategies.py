"""One suite over every strategy, on a table of knobs and on a kernel. No assertion depends on speed."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import zlib
from pathlib import Path

import pandas as pd
import pytest
import tvm_ffi
from helpers import ROOT, dense_tasks, example_in, here, search
from search_cases import stock_tasks
from tvm.s_tir import meta_schedule as ms

import workbench
from workbench.common.errors import Cause
from workbench.compiler.records.file_names import RECORDS
from workbench.compiler.records.record_files import read_records
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import KernelTimer, Outcome

MANUAL = {"workbench": workbench}
exec(example_in("search.md", "class Mutating"), MANUAL)
STRATEGIES = {name: name for name in ("bayesian", "evolutionary", "random")} | {"own": MANUAL["Mutating"]}
TRIALS = 19  # more than any strategy's batch, and a multiple of none
TABLE = pd.DataFrame(itertools.product(range(1, 13), [8, 16, 24, 32], "abc"), columns=["x", "y", "layout"])[::2]
tasks_of = functools.cache(dense_tasks)
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def made_up_ms(text):
    """A fifth of all points fail."""
    code = zlib.crc32(text.encode())
    return 1 + code / 2**32 if code % 5 else None


class Timer:
    width = 1

    def __init__(self, time_of):
        self.time_of = time_of

    def measure(self, workload, candidates, best_ms=None):
        times = [self.time_of(module.script()) for module in candidates]
        return [Outcome(time, None if time else Cause.WRONG) for time in times]


def trials_in(journal):
    programs = [record.schedule(journal.tasks[trial.task]).mod.script() for trial, record in journal.entries]
    return journal.table().assign(point=programs)


@functools.cache
def on_knobs(strategy, seed=1, trials=TRIALS, small=False, time_of=made_up_ms):
    """Returns the trials, with each point as text, and the size of the space."""
    space, points = TABLE[:7] if small else TABLE, []
    table = workbench.minimize(
        lambda knobs: points.append(str(knobs)) or time_of(str(knobs)), space, trials, strategy, seed
    )
    assert set(points) <= set(map(str, space.to_dict("records")))
    return table.assign(point=points), len(space)


@functools.cache
def on_a_kernel(strategy, seed=1, trials=TRIALS, small=False, time_of=made_up_ms):
    (task,) = (tasks := tasks_of(1, 8, 2) if small else tasks_of()).values()
    with tempfile.TemporaryDirectory() as folder:
        journal = search(Path(folder), tasks, strategy, trials, Timer(time_of), seed, start_from_default=False)
        return trials_in(journal), task.space_size


@every_strategy
@pytest.mark.parametrize("run", [on_knobs, on_a_kernel])
class TestEveryStrategy:
    def test_the_budget_is_exact_and_nothing_is_tried_twice(self, run, strategy):
        table, _ = run(strategy)
        assert table.trial.tolist() == list(range(1, TRIALS + 1)) and table.point.is_unique

    def test_a_failure_costs_one_trial(self, run, strategy):
        table, _ = run(strategy)
        assert table.status.tolist() == ["ok" if made_up_ms(point) else "failed" for point in table.point]
        assert table.latency_ms.isna().tolist() == (table.status == "failed").tolist()

    def test_the_search_goes_on_while_everything_fails(self, run, strategy):
        table, _ = run(strategy, trials=9, time_of=lambda text: None)
        assert table.status.tolist() == ["failed"] * 9 and table.point.is_unique

    def test_a_seed_reproduces_the_search(self, run, strategy):
        first, again, other = run(strategy), run.__wrapped__(strategy), run(strategy, seed=2, trials=8)
        assert first[0].point.tolist() == again[0].point.tolist()
        assert first[0].point.tolist()[:8] != other[0].point.tolist()

    def test_a_small_space_is_exhausted_and_the_search_ends(self, run, strategy):
        table, size = run(strategy, trials=50, small=True)
        assert len(table) == table.point.nunique() <= size < 50
        assert len(table) == size or strategy is STRATEGIES["own"]  # which never moves far from its best point


@every_strategy
def test_a_search_resumes_and_a_cut_last_line_costs_one_trial(strategy, tmp_path):
    def resumed(trials):
        return trials_in(search(tmp_path, tasks_of(), strategy, trials, Timer(made_up_ms))).point.tolist()

    before = resumed(5)
    for damaged in (tmp_path / "trials.csv", tmp_path / "database" / RECORDS):
        damaged.write_bytes(damaged.read_bytes()[:-9])
        after = resumed(len(before) + 3)
        assert after[: len(before) - 1] == before[:-1]
        assert len(set(after)) == len(after) == len(read_records(tmp_path)) == len(before) + 3
        before = after


@pytest.fixture(scope="module")
def real_timer():
    with contextlib.closing(KernelTimer(here())) as timer:
        yield timer


@every_strategy
@pytest.mark.parametrize("make", [tasks_of, stock_tasks], ids=["ours", "stock"])
def test_candidates_pass_their_check_and_stock_tvm_reads_their_records(make, strategy, real_timer, tmp_path):
    (task,) = (tasks := make(8, 32)).values()
    journal = search(tmp_path, tasks, strategy, 5, real_timer, start_from_default=make is tasks_of)
    table = trials_in(journal)
    assert table.status.tolist() == ["ok"] * 5 and table.point.is_unique
    assert tvm_ffi.structural_equal(journal.entries[0][1].schedule(task).mod, task.default().mod) == (make is tasks_of)
    stock = ms.database.JSONDatabase(work_dir=str(tmp_path / "database"))
    assert len(stock) == 5 and stock.query_schedule(task.module, task.target, "main") is not None


def test_evolutionary_on_a_kernel_is_meta_schedules_own():
    assert type(resolve_strategy("evolutionary").for_kernel()) is ms.search_strategy.EvolutionarySearch


def test_an_object_runs_the_first_search_and_later_ones_get_it_as_it_was_given():
    given = STRATEGIES["own"]()
    given.calls = []
    resolved = resolve_strategy(given)
    assert resolved.for_knobs() is given
    given.calls.append(1)
    assert resolved.for_knobs().calls == []
    given.lock = threading.Lock()
    resolved = resolve_strategy(given)
    assert resolved.for_knobs() is given
    with pytest.raises(workbench.InputError, match="pass the class of Mutating"):
        resolved.for_knobs()


def test_a_meta_schedule_strategy_needs_a_kernel():
    with pytest.raises(workbench.InputError, match="needs a kernel"):
        on_knobs(workbench.RandomSearch)


def test_the_manuals_use_of_stock_tune_tir_runs_as_written(tmp_path):
    script = f"""
import numpy as np, tvm
from tvm import te
a, b, k = te.placeholder((32, 32)), te.placeholder((32, 32)), te.reduce_axis((0, 32))
func = te.create_prim_func([a, b, te.compute((32, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))])
target, trials = {{"kind": "llvm", "num-cores": 1}}, 4
{example_in("search.md", "tune_tir")}
x, y = (tvm.runtime.tensor(np.full((32, 32), value, "float32")) for value in (1, 0))
tvm.compile(sch.mod, target)(x, x, y)
print(sum(float(each.run_secs[0]) < 1 for each in database.get_all_tuning_records()), np.unique(y.numpy()))
"""
    # Each of TVM's processes would spend up to a minute on intrinsics that this target does not use, and on PyTorch.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types\n"
        "for kind in ('cuda', 'rocm', 'hexagon', 'riscv_cpu', 'arm_cpu', 'x86'):\n"
        "    sys.modules[f'tvm.s_tir.tensor_intrin.{kind}'] = types.ModuleType(kind)\n"
    )
    (tmp_path / "torch.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.stdout.strip().endswith("4 [32.]"), done.stderr[-2000:]
