"""Presets, tags and old target strings."""

import pytest

from workbench.common.errors import InputError
from workbench.compiler.targets.resolving import resolve_target
from workbench.runtime.runnable import require_runnable
from workbench.runtime.targets import describe


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylak"}, "skylake"),
        ("hots", "host"),
        ({"kind": "vulcan"}, "kind must be one of"),
        ("llvm -mcpu=skylak -num-cores 16", "skylake"),
        ("opencl --device=adrenno", "adreno"),
        ("cuda -arch=sm_57", "sm_5"),
        ("cuda -model=1080tie", "1080ti"),
        ("rk3398", "rk3399"),
        ("{oops", "JSON"),
        ({"kind": "llvm", "colour": "red"}, "colour"),
    ],
)
def test_bad_targets_are_refused(target, message):
    with pytest.raises(InputError, match=message):
        resolve_target(target)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("llvm -mcpu=skylake -num-cores 16", "llvm skylake x16"),
        ("llvm -device=arm_cpu -model=bcm2837 -target=armv7l-linux-gnueabihf -mattr=+neon", "llvm cortex-a53+neon x4"),
        ("opencl --device=adreno", "opencl adreno texture"),
        ("opencl -keys=mali,opencl,gpu -device=mali -max_num_threads=256", "opencl mali"),
        ("cuda -model=titanx", "cuda sm_52"),
        ("nvidia/geforce-gtx-1080-ti", "cuda sm_61"),
        ("RK3399", "llvm cortex-a72+neon x2"),
    ],
)
def test_old_strings_presets_and_tags(target, name):
    assert describe(resolve_target(target)) == name


def test_code_for_another_architecture_is_not_run():
    with pytest.raises(InputError, match="cannot run"):
        require_runnable(resolve_target({"kind": "llvm", "mtriple": "riscv64-linux-gnu"}))
