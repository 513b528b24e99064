"""A bundle, where there is neither TVM nor the workbench."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import helpers
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import Function, needs

import workbench
from workbench import cli
from workbench.cli.bundle import bundle
from workbench.cli.bundle_script import MODEL
from workbench.common.host import find_tool
from workbench.lab.races.pytorch_peer import open_torch
from workbench.runtime import cuda, nvrtc
from workbench.studies.compare import CompareStudy

# A driver that has memory, and says what it loads and launches. Every other function of it does nothing.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaDeviceGetAttribute(int* value, int which) { *value = which == 75 ? atoi(getenv("MAJOR")) : 0; return 0; }
int cudaMalloc(void** memory, size_t size) { *memory = memset(aligned_alloc(256, size), 0, size); return 0; }
int cudaMemcpyAsync(void* to, void* from, size_t size) { memcpy(to, from, size); return 0; }
int cuModuleLoadData(void** module, char* code) { *module = code; printf("loaded %.3s\n", code + 1); return 0; }
int cuLaunchKernelEx() { puts("launched"); return 0; }
"""


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "dense"
    assert cli.main(["bundle", "dense:8x16x32", str(folder), "--threads", "1"]) == 0
    return folder


@pytest.fixture
def with_numpy_alone(tmp_path):
    return lambda folder, *flags, **names: helpers.with_numpy_alone(tmp_path, folder / "run.py", *flags, **names)


def test_it_holds_no_path_of_this_machine(bundled):
    with zipfile.ZipFile(bundled / MODEL) as model:
        contents = [*map(model.read, model.namelist()), *(each.read_bytes() for each in bundled.glob("*.*"))]
    folders = (str(each).encode() for each in (bundled.parent, Path(workbench.__file__).parent, sys.prefix))
    assert not [folder for folder in folders if any(folder in each for each in contents)]


def test_its_runs_with_and_without_pytorch_open_in_compare(bundled, with_numpy_alone, open_run, tmp_path):
    assert sum(path.stat().st_size for path in bundled.rglob("*")) < 8e6
    alone, beside = tmp_path / "runs" / "alone", tmp_path / "runs" / "beside"
    assert "PyTorch is not installed" in with_numpy_alone(bundled, "--out", alone).stdout
    subprocess.run([sys.executable, bundled / "run.py", "--peers", "pytorch", "--out", beside], check=True)
    ours, peer = pd.read_csv(beside / "results.csv").itertuples()
    assert (ours.evidence, ours.rounds, ours.error < 1e-4, peer.status) == ("measured", 15, True, "ok")
    assert peer.speedup_low <= peer.speedup <= peer.speedup_high
    study = CompareStudy(open_run("compare", runs=[str(tmp_path / "runs")]))
    assert study.changes.series.tolist() == ["bundle: dense:8x16x32, workbench"]
    assert "as PyTorch" in " ".join(study.findings())


def test_int8_is_labelled_so_and_pytorch_is_held_to_the_float_model(tmp_path):
    np.save(tmp_path / "typical.npy", np.random.default_rng(0).standard_normal((4, 8, 32), "float32"))
    folder = bundle("dense:8x16x32", tmp_path / "bundle", dtype="int8", threads=1, calibration=tmp_path / "typical.npy")
    flags = ["--peers", "pytorch", "--rounds", "1", "--out", tmp_path / "run"]
    subprocess.run([sys.executable, folder / "run.py", *flags], check=True)
    rows = pd.read_csv(tmp_path / "run" / "results.csv")
    assert (rows.dtype.tolist(), rows.status.tolist()) == (["int8", "float32"], ["ok", "ok"])
    again = bundle(str(folder), tmp_path / "of_an_export")
    assert json.loads((again / "bundle.json").read_text())["dtype"] == "int8"


def test_bfloat16_runs_with_numpy_alone(with_numpy_alone, tmp_path):
    folder = bundle("dense:8x16x32", tmp_path / "bundle", dtype="bfloat16", threads=1)
    with_numpy_alone(folder, "--rounds", "1", "--out", tmp_path / "run")
    ours = pd.read_csv(tmp_path / "run" / "results.csv").iloc[0]
    assert (ours["dtype"], ours.status) == ("bfloat16", "ok") and 1e-4 < ours.error < 1e-2


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_transformer_runs_in_float16_in_pytorch(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes)).eval()
    module = Function(lambda self, ids, mask: self.model(ids, mask, use_cache=False)[0], model=model)
    inputs = torch.tensor([[4, 9, 7, 3]]), torch.tensor([[1, 1, 1, 0]])
    arrays, threads = [each.numpy() for each in inputs], torch.get_num_threads()
    peer = open_torch(torch.export.export(module, inputs), arrays, threads, on_gpu=False, compiled=False, half=True)
    (found,) = peer.run(*arrays)
    assert 1e-6 < np.abs(found - module(*inputs).detach().numpy()).max() < 2e-2


def test_pytorch_runs_an_exported_convolution_with_channels_last():
    x = torch.randn(1, 3, 8, 8)
    program = torch.export.export(torch.nn.Conv2d(3, 4, 3), (x,))
    peer = open_torch(program, [x.numpy()], torch.get_num_threads(), on_gpu=False, compiled=False)
    assert peer.run(x.numpy())[0].strides[1] == 4


def test_an_export_with_several_outputs_is_bundled(with_numpy_alone, tmp_path):
    module = Function(lambda self, ids: (self.table(ids), ids > 2, ids.sum()), table=torch.nn.Embedding(5, 4))
    folder = workbench.compile(module, torch.tensor([[1, 4, 3]]), threads=2).export(tmp_path / "export")
    assert cli.main(["bundle", str(folder), str(tmp_path / "bundle")]) == 0
    done = with_numpy_alone(tmp_path / "bundle", "--rounds", 6)
    assert (done.returncode, "the workbench runs export in" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("file", "change", "status", "message"),
    [
        ("program.json", lambda manifest: {"weights": [[0, *each[1:]] for each in manifest["weights"]]}, 1, "wrong"),
        ("standalone.json", lambda _: {"checksums": {"weights.bin": 1}}, 2, "weights.bin is damaged"),
        ("standalone.json", lambda _: {"cpu_features": ["avx1024"]}, 2, "needs avx1024"),
    ],
)
def test_what_is_wrong_or_cannot_run_is_not_timed(file, change, status, message, bundled, with_numpy_alone, tmp_path):
    path = shutil.copytree(bundled, tmp_path / "copy") / file
    path.write_text(json.dumps((content := json.loads(path.read_text())) | change(content)))
    done = with_numpy_alone(path.parent, "--out", tmp_path / "out")
    assert (done.returncode, message in done.stderr, (tmp_path / "out").exists()) == (status, True, False)


def test_bad_input_is_named(bundled, tmp_path, capsys):
    for arguments, message in [
        (["mobilenet", bundled / "runtime"], "is not a bundle"),
        (["mobilenet", tmp_path, "--target", "opencl"], "no runtime for opencl"),
        (["mobilenet", tmp_path, "--target", "pixel2"], "use an RPC server"),
        ([bundled, tmp_path, "--dtype", "float16"], "compiled already"),
    ]:
        assert (cli.main(["bundle", *map(str, arguments)]), message in capsys.readouterr().err) == (2, True)


def test_cuda_gets_as_far_as_launching_with_a_driver_that_computes_nothing(with_numpy_alone, tmp_path):
    needs(not nvrtc.reason_missing() and find_tool("cc"), "the cuda extra and a C compiler")
    assert cli.main(["bundle", "dense:8x16x32", str(tmp_path / "gpu"), "--target", "nvidia/nvidia-a100"]) == 0
    names = set(re.findall(r"\0(cu(?:da)?[A-Z]\w+)(?=\0)", cuda.RUNTIME.read_text("latin1")))
    rest = [f"int {name}() {{ return 0; }}" for name in names if f" {name}(" not in DRIVER]
    (tmp_path / "driver.c").write_text("\n".join([DRIVER, *rest]))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{cuda.CUDART},--default-symver", "-o", cuda.CUDART]
    subprocess.run([find_tool("cc"), "driver.c", *flags], cwd=tmp_path, check=True)
    (tmp_path / "libcuda.so.1").symlink_to(cuda.CUDART)
    same, other = (with_numpy_alone(tmp_path / "gpu", LD_LIBRARY_PATH=tmp_path, PATH="", MAJOR=major) for major in "89")
    assert (same.stdout.startswith("loaded ELF\nlaunched"), "wrong output" in same.stderr) == (True, True), same.stderr
    assert "no machine code for this GPU (sm_90), and there is no nvcc" in other.stderr
