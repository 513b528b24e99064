"""Operators that the package does not know, from definition to plot, in public calls alone."""

import numpy as np
import torch
from tvm import te
from tvm.script import tirx as T

import workbench


def test_a_fused_rms_norm_and_gate():
    x, gate = te.placeholder((64, 256), name="x"), te.placeholder((64, 256), name="gate")
    weight, k = te.placeholder((256,), name="weight"), te.reduce_axis((0, 256))
    squares = te.compute((64,), lambda i: te.sum(x[i, k] * x[i, k], k), name="squares")
    scale = te.compute((64,), lambda i: te.rsqrt(squares[i] / 256 + 1e-5), name="scale")
    y = te.compute(x.shape, lambda i, j: x[i, j] * scale[i] * weight[j] * gate[i, j] * te.sigmoid(gate[i, j]))

    def reference(x, gate, weight):
        return torch.nn.functional.rms_norm(x, (256,), weight, 1e-5) * torch.nn.functional.silu(gate)

    best = workbench.kernel([x, gate, weight, y], reference=reference, threads=1).tune(trials=5, strategy="random")
    assert list(best.trials.trial) == [1, 2, 3, 4, 5] and best.trials.status[0] == "ok"
    table = workbench.race({"ours": best, "torch": reference}, rounds=3)
    assert table.gflops.gt(0).all() and table.error.max() < 1e-5
    assert workbench.plot(table).png().startswith(b"\x89PNG")


def test_a_stencil():
    @T.prim_func(s_tir=True)
    def blur(x: T.Buffer((66, 130), "float32"), y: T.Buffer((64, 128), "float32")):
        for row, column in T.grid(64, 128):
            with T.sblock("y"):
                i, j = T.axis.remap("SS", [row, column])
                y[i, j] = (x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]) * T.float32(0.25)

    def schedule(sch):
        _, column = sch.get_loops(sch.get_sblock("y"))
        sch.vectorize(sch.split(column, [None, sch.sample_categorical([1, 4, 16], [1 / 3] * 3, decision=0)])[1])

    kernel = workbench.kernel(blur, schedule, lambda x: (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4)
    best = kernel.tune(trials=8)
    assert (len(best.trials), best.flops, best.name) == (3, 4 * 64 * 128, "blur")  # the space has three programs
    np.testing.assert_array_equal(best(np.ones((66, 130), "float32")), np.ones((64, 128), "float32"), strict=True)
    assert len(workbench.plot(best.trials).figure.axes[0].collections[0].get_offsets()) == 3


def test_a_banded_matmul():
    def variants(size):
        band, x, k = te.placeholder((size, 5)), te.placeholder((size + 4, 32)), te.reduce_axis((0, 5))
        y = te.compute((size, 32), lambda i, j: te.sum(band[i, k] * x[i + k, j], k), name="y")

        def reference(band, x):
            return sum(band[:, k, None] * x[k : k + size] for k in range(5))

        naive = workbench.kernel([band, x, y], lambda sch: None, reference, threads=1)
        return {"tuned": naive.tune(trials=3, strategy="random"), "numpy": reference}  # by TVM's stock rules

    table = workbench.race_sizes(variants, [16, 64], rounds=3)
    assert table[["size", "variant"]].values.tolist() == [[16, "tuned"], [16, "numpy"], [64, "tuned"], [64, "numpy"]]
    np.testing.assert_allclose(table.gflops * table.median_ms * 1e6, 2 * 5 * 32 * table["size"])
    assert len(workbench.plot(table).figure.axes[0].containers) == 2
