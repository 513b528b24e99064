"""The records that a search leaves, and where they apply."""

import json
import types

import pytest
import torch
import tvm_ffi
from helpers import FixedTimings, dense_tasks, plan_of, search

import workbench
from workbench.compiler.records.database import AlgorithmRecord, Record, records_for
from workbench.compiler.records.file_names import RECORDS
from workbench.compiler.records.record_files import RecordSet, read_records
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.tuning import loop
from workbench.lab.tuning.journal import Journal
from workbench.runtime.targets import describe


@pytest.fixture(scope="module")
def tasks():
    return dense_tasks()


def programs(journal, tasks):
    return [tvm_ffi.structural_hash(record.schedule(tasks[trial.task]).mod) for trial, record in journal.entries]


def test_earlier_records_seed_a_search_without_being_measured_again(tasks, tmp_path):
    first = programs(search(tmp_path / "a", tasks, "random", 12, FixedTimings()), tasks)
    earlier = records_for(tasks, read_records(tmp_path / "a"))
    assert not set(first) & set(
        programs(search(tmp_path / "b", tasks, "random", 12, FixedTimings(), earlier=earlier), tasks)
    )


def test_records_apply_only_to_their_own_target_unless_asked(tasks, tmp_path):
    search(tmp_path, tasks, "random", 3, FixedTimings())
    records, other = (
        read_records(tmp_path),
        extract_tasks(plan_of(torch.nn.Linear(16, 32), torch.randn(24, 16), threads=2)),
    )
    assert records_for(tasks, records).keys() == tasks.keys()
    with pytest.warns(UserWarning, match="measured on llvm .* x1"):
        assert not records_for(other, records)
    assert records_for(other, records, any_target=True).keys() == other.keys()


def test_another_cpus_records_count_for_their_own_thread_count_first(tasks):
    name, task = next(iter(tasks.items()))
    one, two = (Record(task.identity, f"llvm other x{threads}", 1 / threads, "[]") for threads in (1, 2))
    assert records_for(tasks, [one, two], any_target=True)[name] == [one]
    algorithms = [AlgorithmRecord(target=each.target, choice="layer", algorithm=each.target) for each in (one, two)]
    asked = []
    RecordSet([], any_target=True, algorithms=algorithms).plan(task.target, asked.append)
    assert asked == [{"layer": one.target}]


def test_damaged_records_name_their_line(tasks, tmp_path):
    search(tmp_path, tasks, "random", 3, FixedTimings())
    path = tmp_path / "database" / RECORDS
    lines = path.read_text().splitlines()
    path.write_text("\r\n".join(lines))
    assert len(read_records(path)) == 3
    path.write_text("\n".join([lines[0], json.dumps([0, "nonsense"]), lines[2]]))
    with pytest.raises(workbench.InputError, match="line 2"):
        read_records(path)


def test_a_time_limit_stops_the_search_after_the_batch_that_reaches_it(tasks, tmp_path, monkeypatch):
    class ASecondEach(FixedTimings):
        seconds = 0

        def measure(self, *arguments):
            for outcome in super().measure(*arguments):
                self.seconds += 1
                yield outcome

    timer = ASecondEach()
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=lambda: timer.seconds))
    assert 10 <= len(search(tmp_path, tasks, "bayesian", 50, timer, minutes=10 / 60).entries) < 10 + 4


def test_resuming_passes_over_a_bad_record_and_names_its_line(tmp_path):
    search(tmp_path, tasks := dense_tasks(), "bayesian", 3, FixedTimings())
    lines = (records := tmp_path / "database/database_tuning_record.json").read_text().splitlines(keepends=True)
    records.write_text("".join([lines[0], lines[1].replace('["sums","main"]', '["gone","main"]', 1), lines[2]]))
    search(tmp_path, tasks, "bayesian", 4, FixedTimings())
    journal = Journal(tmp_path, tasks)
    assert [bool(record.seconds) for _, record in journal.entries] == [True, False, True, True]
    assert "line 2 does not replay" in journal.notes[0]


def test_trials_of_a_kernel_that_is_no_longer_made_stay_on_disk(tmp_path):
    kept, old, new = dense_tasks(), dense_tasks(rows=25), dense_tasks(rows=26)
    search(tmp_path, old | kept, "random", 5, FixedTimings(), shares="equal")
    before = Journal(tmp_path, old | kept).table().task.value_counts()
    assert Journal(tmp_path, new | kept).table().task.value_counts().to_dict() == {name: before[name] for name in kept}
    assert Journal(tmp_path, old | kept).table().task.value_counts().equals(before)
    assert len(before) == 2


def test_records_say_when_they_are_for_another_cpu_or_gpu(tasks, tmp_path):
    search(tmp_path, tasks, "random", 2, FixedTimings())
    other = extract_tasks(plan_of(torch.nn.Linear(16, 32), torch.randn(24, 16), target="rk3399"))
    with pytest.warns(UserWarning, match="measured on llvm .* x1, which has other kernels than llvm cortex"):
        assert not records_for(other, read_records(tmp_path))
    one, another = (resolve_target({"kind": "opencl", "model": name}) for name in ("Adreno 640", "Adreno 740"))
    record = Record(1, describe(one), 1.0, "[]", gpu="Adreno 640")
    assert record.is_for(one) and not record.is_for(another)
