"""A standalone export, from C and from Python with numpy alone."""

import ast
import ctypes
import json
import platform
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import needs, with_numpy_alone
from torch import nn

import workbench
from workbench.common.host import cpu_flags, find_tool
from workbench.common.shipped import ARM_ROOT
from workbench.lab.devices.emulators.install import find_emulator
from workbench.runtime.ranges import holds
from workbench.runtime.runnable import FEATURES
from workbench.runtime.standalone import writing
from workbench.runtime.standalone.interface_table import FEATURE_BITS, postfix

BAD_FILE, BAD_CPU, BAD_INPUT = 1, 2, 3
TOKENS = torch.export.Dim("tokens", max=40)


class Scorer(nn.Module):
    """It has names, a size that varies, an index to check, and state of both kinds."""

    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(10, 16), nn.Linear(16, 8)
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("rows", torch.zeros(4, 8))

    def forward(self, ids, weights, row):
        scores = self.dense(self.table(ids)) * weights[:, None]
        self.calls += 1
        self.rows.index_copy_(0, row, scores.sum(0, keepdim=True))
        return {"scores": scores, "seen": (self.rows.sum(1), self.calls * 1)}


def inputs_of(tokens, row=0):
    random = np.random.default_rng(tokens)
    return {"ids": random.integers(0, 10, tokens), "weights": random.random(tokens, "float32"), "row": np.array([row])}


def scorer(**options):
    torch.manual_seed(0)
    shapes = {"ids": {0: TOKENS}, "weights": {0: TOKENS}}
    return workbench.compile(Scorer(), inputs_of(5), dynamic_shapes=shapes, **options)


@pytest.fixture(scope="module")
def program():
    return scorer(threads=2)


@pytest.fixture(scope="module")
def folder(program, tmp_path_factory):
    needs(find_tool("cc") and find_tool("make"), "a C compiler and make")
    folder = program.export(tmp_path_factory.mktemp("standalone") / "a folder", standalone=True)
    subprocess.run(["make", "CC=cc", "CFLAGS=-O1 -Wall -Wextra -Werror"], cwd=folder, check=True)
    return folder


def run_example(folder, out, inputs=None, emulator=()):
    """With an empty environment, so that nothing of Python is on any path."""
    files = [np.save(out / f"{name}.npy", each) or out / f"{name}.npy" for name, each in (inputs or {}).items()]
    done = subprocess.run([*emulator, folder / "example", *files], cwd=out, env={}, capture_output=True, text=True)
    return done, [np.load(path) for path in sorted(out.glob("output*.npy"))]


def test_the_c_example_gives_the_programs_outputs(program, folder, tmp_path):
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 8e6
    for inputs in (None, inputs_of(33, row=2)):
        done, outputs = run_example(folder, tmp_path, inputs)
        assert [line.partition(":")[0] for line in done.stdout.splitlines()] == ["scores", "seen[0]", "seen[1]"], done
        np.testing.assert_equal(outputs, list(program.run_afresh(*(inputs or inputs_of(5)).values())))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (inputs_of(41), "axis 0 of 'ids' must be 0 to 40"),
        ({"weights": np.ones(6, "float32")}, "axis 0 of 'weights' must go with axis 0 of 'ids'"),
        ({"ids": np.full(5, 10)}, "layer table refuses these inputs"),
        ({"row": np.zeros(2, "int64")}, "axis 0 of 'row' must be 1, got 2"),
        ({"row": np.zeros((), "int64")}, "must be int64 with 1 axes"),
    ],
)
def test_c_refuses_bad_inputs_with_a_code_and_a_message(change, message, folder, tmp_path):
    done, outputs = run_example(folder, tmp_path, inputs_of(5) | change)
    assert (done.returncode, message in done.stderr, outputs) == (BAD_INPUT, True, []), done.stderr


@pytest.mark.parametrize("name", ["weights.bin", "interface.tsv", "runtime/program_*.so", "runtime/libtvm_ffi.so"])
def test_c_refuses_a_damaged_file(name, folder, tmp_path):
    (path,) = shutil.copytree(folder, tmp_path / "copy").glob(name)
    path.write_bytes(path.read_bytes()[:-7])
    done, _ = run_example(tmp_path / "copy", tmp_path)
    assert (done.returncode, f"{path.name} is damaged" in done.stderr) == (BAD_FILE, True)


def test_c_sees_the_features_that_linux_sees_and_refuses_a_cpu_without_one(folder, tmp_path):
    assert set(FEATURE_BITS) == set(FEATURES.values())
    table = shutil.copytree(folder, tmp_path / "copy") / "interface.tsv"
    own = {name: bits for name, bits in FEATURE_BITS.items() if (len(bits) == 3) == (platform.machine() == "x86_64")}
    for name, bits in own.items():
        rows = "\t".join(map(str, ("needs", name, *bits))) + "\nfile\tabsent\t0"
        table.write_text(f"workbench\t1\t{zlib.crc32(rows.encode())}\n{rows}")
        done, _ = run_example(table.parent, tmp_path)
        wanted = (BAD_FILE, "absent is missing") if name in cpu_flags() else (BAD_CPU, f"needs {name}, which")
        assert (done.returncode, wanted[1] in done.stderr) == (wanted[0], True), name


CALLER = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include "workbench.h"
static wb_program *program;
static void call(const char *name, int64_t id, float weight, int64_t row, int is_shown) {
  wb_tensor inputs[] = {
    {"row", "int64", 1, {1}, &row}, {name, "float32", 1, {1}, &weight}, {"ids", "int64", 1, {1}, &id}};
  wb_tensor *outputs;
  if (wb_run(program, inputs, 3, &outputs)) { puts(wb_error()); return; }
  float *rows = wb_find(outputs, 3, "seen[0]")->data;
  if (is_shown) printf("%.9g %.9g %g\n", rows[0], rows[1], *(float *)outputs[2].data);
  free(outputs);
}
static void *work(void *nothing) { for (int n = 0; n < 50; n++) call("weights", 1, 1, 3, 0); return nothing; }
int main(void) {
  pthread_t threads[3];
  if (wb_open(".", &program)) return 1;
  call("weights", 3, 1, 0, 1);
  call("weights", 99, 5, 0, 1);
  call("weight", 3, 5, 0, 1);
  call("weights", 4, 2, 1, 1);
  wb_reset(program);
  for (int n = 0; n < 3; n++) pthread_create(&threads[n], NULL, work, NULL);
  for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
  call("weights", 4, 2, 1, 1);
  wb_close(program);
}
"""


def test_c_takes_names_keeps_state_through_a_refusal_and_serves_several_threads(program, folder, tmp_path):
    (tmp_path / "caller.c").write_text(CALLER)
    command = ["cc", "-I.", tmp_path / "caller.c", "workbench.c", "-ldl", "-lm", "-pthread", "-o", tmp_path / "caller"]
    subprocess.run(command, cwd=folder, check=True)
    lines = subprocess.check_output([tmp_path / "caller"], cwd=folder, env={}, text=True).splitlines()
    program.reset()
    program(np.array([3]), np.float32([1]), np.array([0]))
    rows, _ = program(np.array([4]), np.float32([2]), np.array([1]))["seen"]
    first, second, third = (np.float32(lines[at].split()).tolist() for at in (0, 3, 4))
    assert (first, second, third) == ([rows[0], 0, 1], [*rows[:2], 2], [0, rows[1], 151])
    assert "layer table refuses" in lines[1] and lines[2].endswith("the program's inputs are ids, weights, row")


def test_a_cross_built_example_runs_under_qemu(program, tmp_path):
    needs(find_tool("aarch64-linux-gnu-gcc") and find_emulator("aarch64") and ARM_ROOT.exists(), "a compiler for ARM")
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}
    folder = scorer(target=target, threads=2).export(tmp_path / "arm", standalone=True)
    subprocess.run(["make", "CC=aarch64-linux-gnu-gcc", "CFLAGS=-O1 -Wall -Wextra -Werror"], cwd=folder, check=True)
    qemu = [find_emulator("aarch64"), "-L", ARM_ROOT, "-E", f"LD_LIBRARY_PATH={ARM_ROOT / 'lib'}", "-cpu"]
    done, outputs = run_example(folder, tmp_path, inputs_of(19), [*qemu, "cortex-a76"])
    assert len(outputs) == 3, done.stderr
    for found, wanted in zip(outputs, program.run_afresh(*inputs_of(19).values()), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    done, _ = run_example(folder, tmp_path, None, [*qemu, "cortex-a53"])
    assert (done.returncode, "which this CPU lacks" in done.stderr) == (BAD_CPU, True)


LOADING = """
import json, loader, numpy as np
program = loader.load()
def call(id, weight, row, name="weights"):
    try:
        outputs = program(row=np.array([row]), ids=np.array([id]), **{name: np.float32([weight])})
        return [each.tolist() for each in outputs["seen"]]
    except ValueError as error:
        return str(error)
print(json.dumps([call(3, 1, 0), call(99, 5, 0), call(3, 5, 0, "weight"), call(4, 2, 1)]))
"""


def test_the_loader_needs_only_numpy_and_is_called_as_the_program_is(program, folder, tmp_path):
    done = with_numpy_alone(tmp_path, "-c", LOADING, cwd=folder)
    assert not done.returncode, done.stderr
    _, bad_index, bad_name, last = json.loads(done.stdout)
    program.reset()
    program(np.array([3]), np.float32([1]), np.array([0]))
    assert last == [each.tolist() for each in program(np.array([4]), np.float32([2]), np.array([1]))["seen"]]
    assert "the index 99 is out of range" in bad_index and "its inputs are ids, weights, row" in bad_name


def test_sizes_that_depend_on_data_and_writes_into_inputs_need_nothing_more(folder, tmp_path):
    class Selecting(nn.Module):
        def forward(self, x):
            x.mul_(2)
            return x[x > 0], x.topk(2).indices, x.unique()

    x = np.float32([1, -2, 3, 1])
    program = workbench.compile(Selecting(), x, threads=1)
    shutil.copy(folder / "example", other := program.export(tmp_path / "other", standalone=True))
    done, outputs = run_example(other, tmp_path)
    np.testing.assert_equal(outputs, list(program(x.copy())), done.stderr)
    script = "import loader, numpy; x = numpy.float32([1, -2, 3, 1]); print(loader.load()(x)[0], x)"
    assert with_numpy_alone(tmp_path, "-c", script, cwd=other).stdout == "[2. 6. 2.] [ 2. -4.  6.  2.]\n"
    assert workbench.load(other)(x)[0].tolist() == [2, 6, 2]


def test_c_and_python_agree_on_conditions_of_sizes(tmp_path):
    needs(find_tool("cc"), "a C compiler")
    sources = Path(writing.__file__).parent / "c"
    (tmp_path / "test.c").write_text(
        '#include "workbench.c"\nint test(char *formula, int a, int b) '
        "{ return holds(formula, &(wb_tensor){.ndim = 2, .shape = {a, b}}); }"
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{sources}", "test.c", "-o", "test.so", "-lm"], cwd=tmp_path, check=True
    )
    test = ctypes.CDLL(tmp_path / "test.so").test
    conditions = [
        "(a - 7) // 3 != b % 4",
        "not (a == 1 and b > 2) or 2 <= b < a",
        "-a % 5 >= max(1, b // 2, 3) - min(a, b)",
        "math.floor(0.3 * torch.sym_float(a)) < math.ceil(b / 4)",
        "math.trunc((a - 9) / 2) ** 2 == (4 if a > b else abs(b - 3))",
    ]
    for text in conditions:
        guard = ast.unparse(_WithShapes().visit(ast.parse(text)))
        formula = postfix(ast.parse(guard, mode="eval").body).encode()
        sizes = [(a, b) for a in range(1, 14) for b in range(1, 14)]
        assert [test(formula, *each) for each in sizes] == [holds(guard, (each,)) for each in sizes], text


class _WithShapes(ast.NodeTransformer):
    def visit_Name(self, node):
        return ast.Name(f"shapes[0][{'ab'.index(node.id)}]") if node.id in ("a", "b") else node
