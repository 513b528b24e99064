"""NVIDIA's compiler without a GPU or a toolkit, and what it says of a kernel."""

import sys

import pytest
import torch
import tvm
from helpers import Function, needs, plan_of
from tvm.support import nvcc

import workbench
from workbench.common.host import find_tool
from workbench.compiler.build import build
from workbench.lab.devices.cuda import check_cuda, kernel_resources, occupancy
from workbench.runtime import cuda, nvrtc

KERNELS = """
#include <cuda_fp16.h>
#include <mma.h>
using namespace nvcuda::wmma;
extern "C" __global__ void __launch_bounds__(64) product(half* a, float* c) {
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0.f), load_matrix_sync(left, a, 16), load_matrix_sync(right, a + 256, 16);
  mma_sync(sum, left, right, sum), store_matrix_sync(c, sum, 16, mem_row_major);
}
extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* a) {
  __shared__ volatile float tile[1000];
  float held[100];
  _Pragma("unroll") for (int i = 0; i < 100; i++) held[i] = a[i];
  tile[threadIdx.x % 1000] = a[0];
  _Pragma("unroll") for (int i = 0; i < 100; i++) a[i] = held[99 - i] + tile[i];
}
"""
PLAIN = 'extern "C" __global__ void divide(float* a) { a[0] = a[1] < INFINITY ? a[0] / a[1] : 0; }'
BAD = "__global__ void kernel() { missing(); }"


@pytest.fixture
def only_nvrtc(monkeypatch):
    needs(not nvrtc.reason_missing(), "the cuda extra")
    monkeypatch.setattr("workbench.lab.devices.cuda.find_tool", lambda _: None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_PATH", "no such folder")


@pytest.fixture
def no_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc.reason_missing.cache_clear()
    yield
    nvrtc.reason_missing.cache_clear()


def test_nvrtc_accepts_or_refuses_source(only_nvrtc):
    for architecture in (nvrtc.architectures()[0], "sm_90a"):
        assert check_cuda(PLAIN, architecture).endswith(f"accepts the source for {architecture}")
    with pytest.raises(workbench.RunError, match=r"NVRTC .* sm_80: .*missing.* undefined"):
        check_cuda(BAD, "sm_80")
    assert check_cuda(PLAIN, "sm_20").endswith("does not know sm_20")


def test_tvm_compiles_without_a_toolkit_the_code_that_it_would_with_one_but_for_fast_maths(only_nvrtc, monkeypatch):
    with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):
        ours = bytes(tvm.get_global_func("tvm_callback_cuda_compile")(PLAIN))
        with pytest.raises(RuntimeError, match="Cannot find CUDA headers"):  # or else ours is not needed
            nvcc.tvm_callback_cuda_compile(PLAIN)
    folders = [nvrtc.wheel_file(*each) for each in nvrtc.HEADERS.items()]
    monkeypatch.setenv("CUDA_PATH", str(folders[0].parent))
    options = [*cuda.PRECISE["TVM_CUDA_NVRTC_EXTRA_OPTS"].split(), *(f"-I{folder}" for folder in folders)]
    theirs = nvcc.compile_cuda(PLAIN, "ptx", "sm_80", options).rstrip(b"\0").decode()
    assert ours.startswith(b"\x7fELF")
    assert theirs.partition(".entry")[2] == nvrtc.compile_source(PLAIN, "sm_80").ptx.partition(".entry")[2]


def test_maths_is_precise_here_and_on_a_server_that_compiles_with_fast_maths(only_nvrtc, monkeypatch):
    def ptx(source):
        return nvcc.compile_cuda(source, "ptx", "sm_80", [f"-I{each}" for each in folders]).decode()

    folders = [nvrtc.wheel_file(*each) for each in nvrtc.HEADERS.items()]
    monkeypatch.setenv("CUDA_PATH", str(folders[0].parent))
    source = build(plan_of(Function(lambda _, x: x**5 + x.sin()), torch.randn(8), target="cuda")).source()
    bare = source.partition("#endif")[2]
    fast = ptx(bare)
    assert all(each in fast for each in ("lg2.approx", "sin.approx"))
    for precise in (ptx(source), nvrtc.compile_source(bare, "sm_80").ptx):
        assert not any(each in precise for each in ("lg2.approx", "sin.approx"))


def test_each_kernel_has_its_resources(only_nvrtc):
    product, crowded = kernel_resources(KERNELS, "sm_80", {"product": 40_000}).itertuples()
    assert (product.threads, product.tensor_cores, product.spill_bytes, product.shared_bytes) == (64, True, 0, 40_000)
    assert (product.modelled_occupancy, product.limited_by) == (4 * 64 / 2048, "shared memory")
    assert (crowded.tensor_cores, crowded.shared_bytes, crowded.registers <= 64) == (False, 4000, True)
    assert min(crowded.spill_bytes, crowded.local_bytes) >= 4 * (100 - 64)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (("sm_80", 256, 32, 0), (1, "threads")),
        (("sm_80", 256, 33, 0), (0.75, "registers")),
        (("sm_86", 32, 16, 0), (1 / 3, "blocks")),
        (("sm_90a", 128, 32, 57 * 1024), (3 / 16, "shared memory")),  # a fourth would fit but for the driver's share
        (("sm_61", 128, 32, 49 * 1024), (0, "shared memory")),
        (("sm_62", 1024, 40, 0), (0, "registers")),
        (("sm_35", 128, 32, 0), None),
    ],
)
def test_occupancy_is_as_nvidias_calculator_has_it(kernel, expected):
    assert occupancy(*kernel) == expected


def test_with_no_compiler_the_source_is_unchecked_and_the_remedy_named(no_nvrtc, monkeypatch):
    monkeypatch.setattr("workbench.lab.devices.cuda.find_tool", lambda _: None)
    said = check_cuda(BAD, "sm_61")
    assert all(words in said for words in ("unchecked", "cuda-bindings", "[cuda]"))


def test_without_the_extra_nvcc_refuses_bad_source(no_nvrtc):
    if not find_tool("nvcc"):
        pytest.skip("the CUDA toolkit is optional")
    with pytest.raises(workbench.RunError, match="undefined"):
        check_cuda(BAD, "sm_61")
