"""Hexagon code under QEMU."""

import contextlib
import re
import subprocess

import pandas as pd
import pytest
import tvm
from helpers import needs, notebook_names
from tvm import tirx

import workbench
from workbench.common.host import find_tool
from workbench.compiler.kernels import hvx
from workbench.lab.devices.emulators import hexagon, install
from workbench.lab.devices.tracker import local_fleet
from workbench.lab.trials.runner import open_function
from workbench.studies import hvx_elementwise
from workbench.studies.hvx_elementwise import HvxStudy

NAMES = notebook_names("hvx_elementwise", "operators", "schedule")
ONE = {"schedules": "vectorised", "vectors": 8, "alignments": 128, "target": None}


@pytest.fixture(autouse=True)
def emulator():
    needs(not hexagon.reason_not_emulated(), "qemu-hexagon, llvm-mc and lld")


@pytest.fixture
def study_of(open_run):
    def make(operator_table=None, schedule_table=None, **values):
        tables = NAMES["OPERATORS"] | (operator_table or {}), NAMES["SCHEDULES"] | (schedule_table or {})
        return HvxStudy(open_run("hvx_elementwise", **ONE | values), *tables)

    return make


def test_the_notebook_reaches_the_bound_and_writes_the_original_table(quick):
    folder, results = quick("hvx_elementwise")
    counted = results[results.evidence == "emulated"].set_index(["dtype", "schedule", "alignment"]).packets_per_vector
    assert 2 < counted["int8", "vectorised", 128] <= 2.05 < counted["int8", "vectorised", 64]
    assert counted["int8", "default", 128] > 200
    floats = results[(results.dtype == "float32") & (results.evidence == "compiled")]
    assert (set(floats.schedule), floats.packets.isna().all(), floats.loop_packets.gt(0).all()) == (
        {"vectorised"},
        True,
        True,
    )
    products = pd.read_csv(folder / "products.csv").set_index(["workload", "variant"])
    assert set(products.evidence) == {"emulated"} and products.over_bound.min() >= 1
    assert products.groupby("workload").over_bound.min().max() <= 1.3 < products.over_bound.max()
    tiled = products.loc["int8 by uint8 matmul", "vrmpy, 4x4 tile"]
    assert tiled.spills == 0 and tiled.loop_packets < tiled.loop_multiplies <= 2 * tiled.loop_packets
    table = pd.read_csv(folder / "hvx.tsv", sep="\t")
    first = "dtype sched_type mem_scope num_vecs_per_tensor status median(µsec) min(µsec) max(µsec) comment"
    assert (list(table.columns[:9]), set(table.status)) == (first.split(), {"OK"})
    assert table["median(µsec)"].notna().tolist() == (table.evidence == "measured").tolist()
    assert workbench.read_log(folder / "hvx.tsv").latency_ms.count() == 4
    for name in (hexagon.LOWERED, hexagon.ASSEMBLY, hexagon.BINARY):
        assert len(list(folder.glob(f"configurations/*/{name}"))) == 8


def test_every_operator_and_integer_type_is_bit_exact(study_of):
    results = study_of(operators=list(NAMES["OPERATORS"]), dtype="int8,uint8,int16,int32").sweep()
    assert set(results.evidence) == {"emulated"}, results[results.status != "ok"][["name", "comment"]].values
    assert results.hvx_instructions.gt(0).all()


def test_every_schedule_is_bit_exact_on_whole_and_part_vectors(study_of):
    study = study_of(schedules=list(NAMES["SCHEDULES"]), vectors=[0.3, 37.6, 64], dtype="int16")
    results = study.sweep()
    assert set(results.evidence) == {"emulated"}, results[results.status != "ok"][["name", "comment"]].values
    part = results[results.vectors == 37.6].set_index("schedule").packets
    assert part["tail"] < part["vectorised"] / 5
    assemblies = study.run.folder.glob(f"configurations/*64_vectors*/{hexagon.ASSEMBLY}")
    fetching = [path.parent.name for path in assemblies if "l2fetch" in path.read_text()]
    assert ["prefetched" in name for name in fetching] == [True]


def test_auto_vectorisation_and_aliasing_change_the_code(study_of):
    results = study_of(schedules="default", vectors=64, auto_vectorise="false,true", may_alias="false,true").sweep()
    packets = results.set_index(["auto_vectorise", "may_alias"]).packets
    assert packets[True, False] < packets[False, False] / 20
    assert packets[True, False] < packets[True, True]


def test_vtcm_reaches_the_lowered_code_and_is_skipped_past_its_capacity(study_of):
    study = study_of(memory_scopes="global,global.vtcm", vectors=[8, 11000], architectures="v68,v69")
    results = study.sweep()
    (skipped,) = results[results.status != "ok"].itertuples()
    assert (skipped.status, skipped.mem_scope, skipped.vectors, skipped.architecture) == (
        "skipped",
        "global.vtcm",
        11000,
        "v68",
    )
    for row in results[results.status == "ok"].itertuples():
        assert ("global.vtcm" in study.code(row.name)["Lowered IR"]) == (row.mem_scope == "global.vtcm")


def test_counts_repeat_and_agree_with_the_execution_trace(tmp_path):
    function = hvx.workload(operator := hvx.OPERATORS["add"], "int8", 1280, "global", 128, False)
    sch = tvm.s_tir.Schedule(function)
    NAMES["vectorised"](sch, *sch.get_loops(sch.get_sblock("result")), 128)
    usage = subprocess.run([install.find_emulator("hexagon"), "-h"], capture_output=True, text=True).stdout
    tracing = ["-one-insn-per-tb" if "one-insn-per-tb" in usage else "-singlestep", "-d", "exec,nochain"]
    target, inputs, counts = str(hvx.hexagon_target("v68", False)), hvx.operands(operator, "int8", 1280, 0), []
    for device in map(hexagon.EmulatedHexagon, ([], [*tracing, "-D", str(tmp_path / "trace")])):
        open_function(sch.mod, target, hvx.PIPELINE, inputs, device).run()
        counts.append(device.counts)
    assert counts[0] == counts[1]
    (tmp_path / hexagon.BINARY).write_bytes(device.files[hexagon.BINARY])
    symbols = subprocess.run(
        [find_tool("llvm-nm"), "-S", tmp_path / hexagon.BINARY], capture_output=True, text=True
    ).stdout
    kernel = [
        range(int(at, 16), int(at, 16) + int(size, 16)) for at, size in re.findall(r"(\w+) (\w+) [tT] .*main", symbols)
    ]
    packets = [int(address, 16) for address in re.findall(r"\[\w+/(\w+)/", (tmp_path / "trace").read_text())]
    assert counts[0].packets == sum(address in function for address in packets for function in kernel)
    assert counts[0].hvx_instructions == 4 * 10  # two loads, an add and a store for each vector


def test_wrong_crashing_and_hanging_kernels_are_rows(study_of, tmp_path, monkeypatch):
    def replaced(statement):
        return lambda sch, loop, lanes: sch.mod.update_func(
            sch.mod.get_global_var("main"), sch.mod["main"].with_body(statement(sch.mod["main"].params[-1]))
        )

    def zero(output, at):
        return tirx.BufferStore(output, tirx.const(0, "int8"), [at])

    planted = {
        "crash": replaced(lambda output: zero(output, 0x3000_0000)),
        "hang": replaced(
            lambda output: tirx.While(output[1] != 0, tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.sideeffect")))
        ),
    }
    monkeypatch.setattr(hvx_elementwise, "EMULATOR_SECONDS", 2)
    monkeypatch.chdir(tmp_path)
    wrong = {"wrong": hvx.Operator(lambda a, b: a - b, hvx.OPERATORS["add"].reference)}
    study = study_of(wrong, planted, operators="add,wrong", schedules="vectorised,crash,hang")
    results = study.sweep()
    study.write_original_table()
    assert pd.read_csv(study.run.folder / "hvx.tsv", sep="\t").status.tolist() == ["OK"] + ["FAIL"] * 5
    for row, cause in ((1, "SIGSEGV"), (2, "hung"), (3, "wrong output")):
        assert cause in results.comment[row]
    assert not [path for path in tmp_path.rglob("*") if "core" in path.name]


def test_without_an_emulator_rows_are_compiled_and_say_how_to_get_one(monkeypatch):
    monkeypatch.setattr(install, "find_emulator", lambda architecture: None)
    with pytest.raises(workbench.InputError, match="workbench get-emulators"):
        hexagon.EmulatedHexagon().load({})


def test_the_same_schedules_are_measured_through_rpc(study_of):
    with local_fleet(1, "dsp") as fleet:
        study = study_of(
            schedules="prefetched,parallel", vectors=64, target="host", rpc_key="dsp", rpc_port=fleet.tracker.port
        )
        study.sweep()
        timed = study.time_on_device()
    assert timed[["evidence", "error"]].values.tolist() == [["measured", 0]] * 2
    assert timed.target.str.endswith("on dsp").all()


@pytest.mark.parametrize("remote", [False, True])
def test_a_schedule_that_writes_past_its_output_fails_everywhere_and_harms_no_other(remote, study_of):
    def overrun(sch, loop, lanes):
        sch.vectorize(sch.split(loop, [None, lanes], disable_predication=True)[1])

    with local_fleet(1, "dsp") if remote else contextlib.nullcontext() as fleet:
        where = {"rpc_key": "dsp", "rpc_port": fleet.tracker.port} if remote else {}
        study = study_of({}, {"overrun": overrun}, schedules="overrun,tail", vectors=16.1, target="host", **where)
        for table in (study.sweep(), study.time_on_device()):
            assert table.status.tolist() == ["failed", "ok"]
            assert "outside" in table.comment[0]
