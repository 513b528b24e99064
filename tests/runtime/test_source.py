"""A program's generated code, wherever the program came from."""

import pytest
import torch

import workbench


@pytest.mark.parametrize(
    ("target", "file", "word"),
    [
        ("1080ti", "kernels.cu", "__global__"),
        ("mali-t860", "kernels.cl", "__kernel"),
        ("apple-m1", "kernels.metal", "kernel void"),
    ],
)
def test_a_gpu_export_holds_its_source(target, file, word, tmp_path):
    built, cached = (workbench.compile(torch.nn.Tanh(), torch.randn(4, 8), target) for _ in range(2))
    folder = cached.export(tmp_path / "program")
    assert word in built.source()
    assert built.source() == cached.source() == workbench.load(folder).source() == (folder / file).read_text()
    del cached.library.files[file]  # as in the first exports
    assert word in cached.source()


def test_a_cpu_program_from_the_cache_gives_the_same_instructions():
    def instructions(program):
        return sorted(line.split()[0] for line in program.source().splitlines() if line.startswith("\tf"))

    built, cached = (workbench.compile("dense:8x16x32", target="rk3399") for _ in range(2))
    assert "fmla" in instructions(cached) == instructions(built)
