"""Readers of the logs that users already have."""

import json
import random
import subprocess
import sys

import pytest
from helpers import ROOT

import workbench
from workbench.cli.runners import HEADER

ENTITY = [["tile_x", "sp", [-1, 4]], ["unroll", "ot", 1]]
ARGUMENTS = [["TENSOR", "float32", [4, 8]]]


def meta_schedule(costs, failed):
    return [0, [[[], [[3, 2]]], [1e10] if failed else costs, {"kind": "llvm", "mcpu": "znver3"}, ARGUMENTS]]


def autotvm(costs, failed):
    return {
        "input": ["llvm", "dense", ARGUMENTS, {}],
        "config": {"entity": ENTITY},
        "result": [costs, 4 * failed, 1, 2],
    }


def old_autotvm(costs, failed):
    task = ["llvm", "dense", ARGUMENTS, {}, ["dense"], {"i": 1, "t": "direct", "c": None, "e": ENTITY}]
    return {"i": task, "r": [[1e9] if failed else costs, 2 * failed, 1, 2], "v": 0.1}


def ansor(costs, failed):
    return {"i": [['["abc", 4, 8]', "llvm", [8], "", 2], [[], []]], "r": [costs, 7 * failed, 1, 2], "v": "v0.6"}


SAVED = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "annotated": lambda text: f"My tuning log\n\n# a note\n{text.rstrip()}".encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("record", [meta_schedule, autotvm, old_autotvm, ansor])
def test_a_latency_is_the_mean_of_a_records_costs_and_failures_have_none(record, saved, tmp_path):
    draw = random.Random(3)
    trials = [([draw.random() for _ in range(draw.randint(1, 4))], draw.random() < 0.3) for _ in range(20)]
    (path := tmp_path / "log").write_bytes(SAVED[saved]("".join(json.dumps(record(*each)) + "\n" for each in trials)))
    table = workbench.read_log(path)
    assert table.status.tolist() == ["failed" if failed else "ok" for _, failed in trials]
    assert table.latency_ms.dropna().tolist() == pytest.approx(
        [1e3 * sum(c) / len(c) for c, failed in trials if not failed]
    )
    assert (table.workload.nunique(), set(table.evidence)) == (1, {"recorded"})


def test_a_database_names_workloads_by_operator_and_shape_and_schedules_by_their_tiles(tmp_path):
    trace = [
        ["GetBlock", [], ["pad", "main"], ["b0"]],
        ["GetBlock", [], ["T_matmul", "main"], ["b1"]],
        ["GetLoops", ["b1"], [], ["l2", "l3"]],
        ["SamplePerfectTile", ["l2"], [2, 64], ["v4", "v5"]],
        ["SampleCategorical", [], [[0, 16, 64], [0.4, 0.3, 0.3]], ["v6"]],
        ["Annotate", ["b1", "v6"], ["meta_schedule.unroll_explicit"], []],
    ]
    records = ([number, [[trace, [[3, [2, 2]], [4, 2]]], [1], {"kind": "llvm"}, ARGUMENTS]] for number in (0, 1, 0))
    (path := tmp_path / "database_tuning_record.json").write_text("\n".join(map(json.dumps, records)))
    table = workbench.read_log(path)
    assert table.workload.tolist() == ["matmul: 4x8", "matmul: 4x8 (workload 1)", "matmul: 4x8"]
    assert json.loads(table.config[0]) == {"tile_1": [2, 2], "unroll_explicit_1": 64}


def test_a_database_is_read_with_or_without_its_workloads_and_without_tvm(tmp_path):
    unmeasured = [0, [[[], []], None, None, None]]
    (tmp_path / "database_tuning_record.json").write_text(
        f"{json.dumps(meta_schedule([0.5], False))}\n{json.dumps(unmeasured)}\n"
    )
    assert workbench.read_log(tmp_path).workload[0] == "workload: 4x8"
    (tmp_path / "database_workload.json").write_text('["123", "bm90IHJlYWQ="]\n')
    assert workbench.read_log(tmp_path / "database_workload.json").workload_hash[0] == "123"
    script = "import sys, workbench; print(*workbench.read_log('.').status, 'tvm' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stdout == b"ok failed False\n"
    )


def test_a_cut_last_line_is_left_out_and_other_damage_is_named(tmp_path):
    line = json.dumps(autotvm([1], False))
    (path := tmp_path / "log").write_text(f"{line}\n{line[:30]}")
    with pytest.warns(UserWarning, match="line 2"):
        assert len(workbench.read_log(path)) == 1
    for text, place in (
        (f"{line}\n{line[:30]}\n{line}\n", 2),
        (f"{line[9:]}\n{line}\n", 1),
        ("[" * 100_000, 1),
        ("a,b\n1,2", 1),
    ):
        path.write_text(text)
        with pytest.raises(workbench.InputError, match=f"log, line {place}"):
            workbench.read_log(path)


TUNING = f"{HEADER}\n64,1234.5,1.25,2,1,0.5,2,3.5,0.1,250,True,False,False,ucb,0.1\n"
TUNING += "128,0.75,1,1,1,1,2,7,0.1,250,,,,ucb,0.1\n"
HVX = "dtype\tsched_type\tmem_scope\tnum_vecs_per_tensor\tstatus\tmedian(µsec)\tmin(µsec)\tmax(µsec)\tcomment\n"
HVX += (
    "int8\t2\tglobal\t16\tOK\t2.5\t2\t3\t\nint8\t1\tglobal.vtcm\t2048\tFAIL\t\t\t\ttoo big\nint8\t1\tglobal\t1\tSKIP\n"
)
TYPED = SAVED | {
    "european": lambda text: text.replace(",", ";").replace("\t", ";").replace(".", ",").encode("cp1252"),
    "shouted": lambda text: text.replace("µ", "u").upper().encode(),
}


@pytest.mark.parametrize("saved", TYPED)
def test_tables_as_people_save_them(saved, tmp_path):
    (tuning := tmp_path / "bayesian_resnet50.csv").write_bytes(TYPED[saved](TUNING))
    (hvx := tmp_path / "table.tsv").write_bytes(TYPED[saved](HVX))
    assert workbench.read_log(tuning)[["workload", "latency_ms", "trials"]].values.tolist() == [
        ["resnet50", 1234.5, 64],
        ["resnet50", 0.75, 128],
    ]
    table = workbench.read_log(hvx)
    assert (table.status.tolist(), table.latency_ms.dropna().tolist()) == (["ok", "failed", "skipped"], [0.0025])


@pytest.mark.parametrize(("time", "status"), [("inf", "failed"), ("-1", "failed"), ("", "ok")])
def test_an_hvx_row_never_has_an_impossible_time(time, status, tmp_path):
    (path := tmp_path / "table.tsv").write_text(HVX.replace("OK\t2.5", f"OK\t{time}"))
    table = workbench.read_log(path)
    assert (table.status[0], table.latency_ms.dropna().tolist()) == (status, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('1,"1,234",1', "thousands or decimals"),
        ("1,1,5,2", "4 cells"),
        ("1,fast,1", "not a number"),
        ("n/a,n/a,n/a", "no number of trials"),
    ],
)
def test_an_ambiguous_or_bad_cell_is_named(row, message, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"trials,mean,median\n{row}\n")
    with pytest.raises(workbench.InputError, match=f"line 2: .*{message}"):
        workbench.read_log(path)


@pytest.mark.parametrize(
    ("name", "records", "failed", "best_ms"),
    [
        ("adreno/conv2d_NCHWc_KCRSk_tx_tune2.autotvm.shared.log", 306, 0, 31.3368),
        ("adreno/conv2d_NCHWc_KCRSk_tx_tune.texture.noshared.log", 816, 48, 0.8689),
        ("adreno/mobilenetv1.texture.float16.acc32.autotvm.log", 20, 0, 0.0622),
        ("ansor/resnet-50-NHWC-B1-llvm.json", 26, 0, 0.00783),
        ("meta_schedule_metal/database_tuning_record.json", 80, 0, 0.02762),
    ],
)
def test_real_logs(name, records, failed, best_ms):
    if not (path := ROOT.parent / "shared" / "data" / name).exists():
        pytest.skip("other people's logs are not part of the project")
    table = workbench.read_log(path)
    assert (len(table), (table.status == "failed").sum()) == (records, failed)
    assert table.latency_ms.min() == pytest.approx(best_ms, rel=1e-3)
