"""A program in use: threads, state, damaged files, and other people's files."""

import json
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import Function, released
from torch import nn

import workbench
from workbench.common.files import cache_folder


@pytest.fixture(scope="module")
def program():
    module = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    return workbench.compile(module, torch.randn(32, 256), threads=2, cache=False)


@pytest.fixture(scope="module")
def exported(program, tmp_path_factory):
    return program.export(tmp_path_factory.mktemp("exported"))


def test_several_threads_get_their_own_answers(program):
    inputs = [torch.randn(32, 256) for _ in range(3)]
    wanted = [program(x) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda n: np.array_equal(program(inputs[n % 3]), wanted[n % 3]), range(300)))


def as_released(folder):
    """The first exports had no checksums."""
    manifest = json.loads((folder / "program.json").read_text())
    newer = ("checksums", "fixed", "watched", "state")
    (folder / "program.json").write_text(
        json.dumps({key: value for key, value in manifest.items() if key not in newer})
    )


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("share", [0, 0.3, 0.99])
@pytest.mark.parametrize("name", ["program.so", "example.npz", "weights.bin"])
def test_a_file_that_is_cut_short_is_named(name, share, is_old, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "program")
    if is_old:
        as_released(folder)
        assert workbench.load(folder).example
    os.truncate(folder / name, int((folder / name).stat().st_size * share))
    with pytest.raises(workbench.InputError, match=name):
        workbench.load(folder)


@pytest.mark.parametrize("name", ["program.so", "weights.bin"])
def test_a_damaged_cache_entry_is_rebuilt(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module, x = nn.Linear(4, 4), torch.randn(1, 4)
    wanted = workbench.compile(module, x)(x)
    (path,) = cache_folder().glob(f"*/{name}")
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(workbench.compile(module, x, check="off")(x), wanted)
    assert any(path.read_bytes())


def test_exporting_again_keeps_other_files(program, tmp_path):
    folder = program.export(tmp_path / "program")
    (folder / "notes").mkdir()
    (folder / "notes" / "mine.txt").write_text("mine")
    workbench.compile(nn.Tanh(), x := torch.randn(3)).export(folder)
    assert (folder / "notes" / "mine.txt").read_text() == "mine"
    np.testing.assert_allclose(workbench.load(folder)(x), x.tanh(), atol=1e-6)


def test_a_failed_export_says_why_and_leaves_the_earlier_one(program, tmp_path):
    folder = workbench.compile(nn.Tanh(), x := torch.randn(3)).export(tmp_path / "program")
    before, limits = sorted(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # less than the weights, as on a full disk
    try:
        with pytest.raises(workbench.InputError, match=r"cannot export to .*too large"):
            program.export(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(folder.iterdir()) == before
    np.testing.assert_allclose(workbench.load(folder)(x), x.tanh(), atol=1e-6)
    with pytest.raises(workbench.InputError, match="cannot export"):
        program.export(folder / "weights.bin" / "inside")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))
        self.seen = []

    def forward(self, x):
        self.seen.append(1)
        return self.total.add_(x) * 2


def test_a_buffer_that_is_updated_is_carried_from_call_to_call_and_the_module_is_left_alone(tmp_path):
    program = workbench.compile(module := Counter(), x := torch.ones(2, 3))
    assert (module.training, module.seen, module.total.any()) == (True, [], False)
    assert [program(x)[0, 0] for _ in range(3)] == [2, 4, 6]
    assert workbench.load(program.export(tmp_path / "program"))(x)[0, 0] == 2
    assert workbench.profile(program, rounds=3).summary["output_error"] == 0
    program.reset()
    assert program(x)[0, 0] == 2
    with pytest.raises(workbench.InputError, match="buffer total"):
        workbench.compile(module, x, target="opencl")


def test_state_outside_a_buffer_is_refused_by_name():
    def forward(m, x):
        m.calls += 1
        return x * m.calls

    with pytest.raises(workbench.InputError, match="keeps state in calls"):
        workbench.compile(module := Function(forward, calls=0), torch.randn(3))
    assert module.calls == 0


def test_a_name_takes_the_users_inputs():
    x = torch.randn(5, 784)
    assert workbench.compile("multilayer_perceptron", x)(x).shape == (5, 10)
    with pytest.raises(workbench.InputError, match="takes 1 input"):
        workbench.compile("multilayer_perceptron", [x, x])


FRESH_PROCESS = """
import sys
blocked = ["onnx", "onnxruntime", "pandas", "scipy", "workbench.compiler"]
sys.modules.update(dict.fromkeys(["torch", *blocked]))
import numpy, workbench

for name in ("linked", "unlinked"):
    program = workbench.load(name)
    numpy.save(name, program(*program.example.inputs))
for name in blocked:
    del sys.modules[name]
print("mulps" in workbench.load(sys.argv[1]).source())
print(*(len(workbench.profile(name, rounds=3).calls) for name in ("linked", "unlinked")))
"""


def test_a_fresh_process_runs_exports_without_the_compiler_and_imports_it_when_asked(program, tmp_path, monkeypatch):
    program.export(tmp_path / "linked")
    with monkeypatch.context() as patch:
        patch.setattr("workbench.runtime.library.find_tool", lambda *names: None)
        assert not (program.export(tmp_path / "unlinked") / "program.so").exists()
    command = [sys.executable, "-c", FRESH_PROCESS, released("4d36ad1", tmp_path) / "tuning" / "library"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    calls = str(len(program.manifest.sites))
    assert done.stdout.split() == ["True", calls, calls], done.stderr[-2000:]
    for name in ("linked", "unlinked"):
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), program(*program.example.inputs))
