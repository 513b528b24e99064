"""Stand-ins for a Mac, for Windows, and for a machine with an NVIDIA GPU."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
import tvm
from helpers import needs

import workbench
from workbench.common.host import find_tool
from workbench.compiler.targets.resolving import resolve_target
from workbench.runtime import library
from workbench.runtime.runnable import reason_not_runnable

MACH_O = b"\xcf\xfa\xed\xfe"


@pytest.fixture
def with_sm_86(monkeypatch):
    gpu, real = SimpleNamespace(exist=True, compute_version="8.6"), tvm.device
    monkeypatch.setattr(tvm.runtime, "enabled", lambda _: True)
    monkeypatch.setattr(tvm, "device", lambda kind, *more: gpu if kind == "cuda" else real(kind, *more))


def test_machine_code_runs_only_on_its_own_generation_of_gpus(with_sm_86):
    names = ["sm_61", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"]
    assert [name for name in names if not reason_not_runnable(resolve_target(f"cuda -arch={name}"))] == names[2:4]


def test_a_program_for_another_gpu_is_compiled_and_not_run(with_sm_86, tmp_path):
    program = workbench.compile(torch.nn.ReLU(), x := torch.randn(8), target="nvidia/nvidia-h100", cache=False)
    with pytest.raises(workbench.InputError, match=r"sm_90a? code cannot run on this machine's sm_86"):
        program(x)
    program.export(tmp_path)
    exported = library.Library(program.target, None, {library.LIBRARY: (tmp_path / library.LIBRARY).read_bytes()})
    assert reason_not_runnable(program.target, exported.holds_source) is None


def test_a_mac_links_its_own_libraries_as_mach_o(monkeypatch):
    needs(find_tool("ld64.lld"), "lld")
    monkeypatch.setattr(tvm.target.codegen, "llvm_get_system_triple", lambda: "arm64-apple-darwin23.4.0")
    target, x = resolve_target("llvm -mcpu=apple-m1"), tvm.te.placeholder((8,))
    built = tvm.tirx.build(tvm.te.create_prim_func([x, tvm.te.compute((8,), lambda i: x[i] + 1)]), target)
    assert library.link(built, target).startswith(MACH_O)
    monkeypatch.setattr(library, "find_tool", lambda *names: next((n for n in names if n != "ld64.lld"), None))
    assert library.linker(target)[0] == "cc"


def test_windows_is_refused_as_a_machine_and_as_a_target(monkeypatch):
    with pytest.raises(workbench.InputError, match="Windows is not supported"):
        resolve_target("llvm -mtriple=x86_64-pc-windows-msvc")
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        importlib.reload(workbench)
