"""Cores and features, read from a made-up /proc and /sys."""

import pytest
import tvm

from workbench.common import host
from workbench.common.files import write_atomically
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.runtime import runnable
from workbench.runtime.runnable import reason_not_runnable

THREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}
SVE = " sve sve2 svebitperm"
V2, V1 = {"proc/self/cgroup": "0::/a/b"}, {"proc/self/cgroup": "3:cpu,cpuacct:/a\n2:memory:/a"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SYSTEM", tmp_path)
    return lambda files: [write_atomically(tmp_path / name, text) for name, text in files.items()]


@pytest.mark.parametrize(
    ("usable", "files", "cores"),
    [
        (range(8), {}, 4),
        ([0, 4, 1], {}, 2),
        (range(8), V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 4),
        (range(8), V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        (range(8), V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            range(8),
            V1 | {f"sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_{k}_us": v for k, v in [("quota", "300"), ("period", "100")]},
            3,
        ),
    ],
)
def test_cores_are_physical_and_within_affinity_and_quota(usable, files, cores, system, monkeypatch):
    system(THREADS | files)
    monkeypatch.setattr(host, "usable_cpus", lambda: list(usable))
    assert host.core_count() == cores


def test_a_feature_that_the_name_promises_and_the_machine_hides_is_off(system, monkeypatch):
    monkeypatch.setattr(runnable.codegen, "llvm_get_system_cpu", lambda: "skylake-avx512")
    system({"proc/cpuinfo": "flags\t: avx avx2 fma f16c bmi2"})
    assert "-avx512f" in (config := runnable.host_cpu())["mattr"]
    assert Cpu.of(tvm.target.Target({"kind": "llvm"} | config)).lanes == 8


@pytest.mark.parametrize(("name", "has_sve"), [("neoverse-v2", False), ("neoverse-v2", True), ("generic", False)])
def test_an_arm_cpu_has_the_features_that_the_kernel_lists(name, has_sve, system, monkeypatch):
    monkeypatch.setattr(runnable.codegen, "llvm_get_system_cpu", lambda: name)
    monkeypatch.setattr(runnable.codegen, "llvm_get_system_triple", lambda: "aarch64-unknown-linux-gnu")
    listed = "fp asimd sha3 atomics fphp asimdhp asimdrdm fcma lrcpc asimddp asimdfhm i8mm bf16" + SVE * has_sve
    system({"proc/cpuinfo": f"processor\t: 0\nFeatures\t: {listed}\nCPU implementer\t: 0x41"})
    features = set(runnable.codegen.llvm_get_cpu_features(target := resolve_target()))
    assert any(each.startswith("sve") for each in features) == has_sve
    assert "sdot" in Cpu.of(target).instructions
    assert bool(reason_not_runnable(resolve_target("llvm -mcpu=neoverse-v2"))) != has_sve
