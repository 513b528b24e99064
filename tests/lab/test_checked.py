"""A user's kernel: what it takes, what it refuses, and where it runs."""

import ctypes
import functools
import time

import numpy as np
import pytest
import tvm
from helpers import calling, needs, notebook_names, wrong
from kernel_cases import arrays, doubled, matmul
from tvm import te, tirx, topi
from tvm.script import tirx as T

import workbench
from workbench import CheckError, InputError, RunError
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.conv2d import Knobs, Layer, TextureConv
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.emulators import arm, hexagon
from workbench.lab.devices.tracker import local_fleet


def replaced(change):
    return lambda sch: sch.mod.update_func(sch.mod.get_global_var("main"), change(sch.mod)["main"])


def test_every_form_of_a_function_is_taken_and_says_what_it_was_checked_against():
    function = te.create_prim_func(matmul())
    for form, reference in ((matmul(), np.matmul), (function, None), (tvm.IRModule({"other": function}), None)):
        kernel = workbench.kernel(form, reference=reference)
        a, b = arrays(kernel)
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
        assert ("unscheduled" in repr(kernel)) == (reference is None)
    assert (kernel.flops, kernel.bytes) == (2 * 32 * 48 * 16, 4 * (32 * 16 + 16 * 48 + 32 * 48))
    for inputs, message in (([a], "2 input"), ([a, a], "input b must be float32 of shape .16, 48")):
        with pytest.raises(InputError, match=message):
            kernel(*inputs)


def test_outputs_may_stand_anywhere_and_indices_are_drawn_within_their_table():
    @T.prim_func
    def pick(
        low: T.Buffer((9,), "int32"),
        table: T.Buffer((5,), "int32"),
        at: T.Buffer((9,), "int64"),
        high: T.Buffer((9,), "int32"),
    ):
        for i in range(9):
            low[i] = table[at[i]] - 1
            high[i] = table[at[i]] + 1

    kernel = workbench.kernel(pick, reference=lambda table, at: (table[at] - 1, table[at] + 1))
    low, high = kernel(np.arange(5, dtype="int32"), np.full(9, 4))
    assert (set(low), set(high)) == ({3}, {5})
    with pytest.raises(InputError, match="input at: the index 5 is out of range"):
        kernel(np.arange(5, dtype="int32"), np.full(9, 5))


@pytest.mark.parametrize(
    ("schedule", "reference", "error", "message"),
    [
        (replaced(wrong), np.matmul, CheckError, "the schedule is at fault"),
        (replaced(wrong), None, CheckError, "against the unscheduled function"),
        (None, lambda a, b: a @ b + 0.01, CheckError, "the definition and the reference disagree"),
        (None, lambda a, b: a, CheckError, "shapes"),
        (None, lambda a, b: 0 * (a @ b), CheckError, "prove nothing"),
        (None, lambda a: a, InputError, "reference: it fails"),
        (
            lambda sch: sch.split(sch.get_loops("c")[0], [None, 5], disable_predication=True),
            None,
            CheckError,
            "outside",
        ),
        (replaced(lambda module: calling(module, "abort")), None, RunError, "crashed.*SIGABRT"),
        (replaced(lambda module: calling(module, "pause")), None, RunError, "hung"),
        (lambda sch: ctypes.string_at(0), None, RunError, "crashed TVM with SIGSEGV"),
        (lambda sch: sch.split(sch.get_loops("c")[0], [None, 0]), None, (RunError, InputError), "schedule: "),
        (lambda sch: time.sleep(60), None, RunError, "the function hung"),
        (lambda sch: sch.parallel(sch.get_loops("c")[2]), None, InputError, "schedule: ScheduleError: .*data parallel"),
        (lambda sch: sch.transform_layout("c", "b", lambda k, j: (j, k)), None, InputError, "changes the parameters"),
    ],
)
def test_a_fault_is_an_error_that_names_its_cause(schedule, reference, error, message):
    with pytest.raises(error, match=message):
        workbench.kernel(matmul(), schedule, reference, timeout=1.5 if "hung" in message else None)


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (np.matmul, {}, "expected a PrimFunc"),
        (matmul()[1:], {}, "list every placeholder"),
        (doubled(te.var("n")), {}, "every size must be a number"),
        (doubled(2**15, 2**15), {}, "268,435,456 elements"),
        (doubled(4, dtype="bfloat16"), {}, "numpy cannot check"),
        (tvm.IRModule(), {}, "one PrimFunc"),
        (matmul(), {"schedule": "fast"}, "schedule: must be a function"),
        (matmul(), {"tolerence": 0.1}, "nearest is 'tolerance'"),
        (matmul(), {"target": "hexagon-v1"}, "v68, v69"),
    ],
)
def test_bad_arguments_are_refused(func, options, message):
    with pytest.raises(InputError, match=message):
        workbench.kernel(func, **options)


def formula(compute, dtype="float32", shape=(8, 61)):
    x = te.placeholder(shape, dtype, "x")
    return [x, compute(x)]


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def normalised(x, epsilon=1e-5):
    return x * topi.rsqrt(topi.sum(x * x, 1, True) / 61 + tirx.const(epsilon, x.dtype))


def normalised_in_numpy(x):
    return x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 1e-5)


def each(compute):
    return lambda x: te.compute(x.shape, lambda *at: compute(x[at]))


@pytest.mark.parametrize(
    ("compute", "dtype", "reference", "inputs"),
    [
        (topi.nn.relu, "float32", lambda x: x.clip(0, 6), "large"),
        (topi.nn.relu, "int32", lambda x: x.clip(0, 255), "large"),
        (lambda x: topi.exp(x) / topi.sum(topi.exp(x), 1, True), "float32", softmax, "very large"),
        (lambda x: topi.nn.relu(topi.max(x, 1)), "float16", lambda x: x.max(1), "negative"),
        (lambda x: normalised(x, 5e-6), "float32", normalised_in_numpy, "tiny"),
    ],
)
def test_a_kernel_that_is_right_only_on_ordinary_values_is_refused(compute, dtype, reference, inputs):
    with pytest.raises(CheckError, match=f"on {inputs} inputs"):
        workbench.kernel(formula(compute, dtype), reference=reference, threads=1)


def test_given_inputs_are_the_range_that_a_kernel_is_meant_for():
    inputs = np.linspace(-5, 5, 8 * 61, dtype="float32").reshape(8, 61)
    assert workbench.kernel(formula(topi.nn.relu), reference=lambda x: x.clip(0, 6), inputs=inputs).error == 0


@pytest.mark.parametrize(
    ("compute", "dtype", "reference"),
    [
        (topi.nn.softmax, "float32", softmax),
        (normalised, "float16", normalised_in_numpy),
        (each(lambda x: te.exp(x) - 1), "float32", np.expm1),  # it overflows, and cancels near zero
        (lambda x: topi.tanh(topi.matmul(x, x, transp_b=True)), "float32", lambda x: np.tanh(x @ x.T)),
    ],
)
def test_overflow_and_rounding_on_extreme_inputs_fail_no_right_kernel(compute, dtype, reference):
    assert workbench.kernel(formula(compute, dtype), reference=reference, threads=1).evidence == "measured"


@pytest.mark.parametrize(("dtype", "step"), [("float32", 1), ("int32", 1), ("int8", -1)])
def test_a_read_outside_an_input_is_refused_though_its_value_is_dropped(dtype, step):
    def shifted(neighbour):
        def compute(x):
            return te.compute(x.shape, lambda i: x[i] + neighbour(te.all(i + step >= 0, i + step < 61), x[i + step]))

        return formula(compute, dtype, (61,))

    with pytest.raises(CheckError, match="reads outside x"):
        workbench.kernel(shifted(lambda inside, value: value * inside.astype(dtype)))
    assert workbench.kernel(shifted(lambda inside, value: te.if_then_else(inside, value, 0 * value))).error == 0


def test_a_schedule_may_neither_read_past_an_input_nor_write_into_it():
    def overrun(sch):
        sch.split(sch.get_loops("c")[2], [None, 5], disable_predication=True)

    def spoiling(module):
        function = module["main"]
        store = tirx.BufferStore(function.params[0], tirx.const(7, "float32"), [0, 0])
        return {"main": function.with_body(tirx.SeqStmt([function.body, store]))}

    with pytest.raises(CheckError, match="is nan for"):
        workbench.kernel(matmul(), overrun, np.matmul)
    with pytest.raises(CheckError, match="wrote into its input a"):
        workbench.kernel(matmul(), replaced(spoiling), np.matmul)


@pytest.mark.parametrize(("size", "depth", "is_epilogue"), [(32, 1024, False), (128, 2, True)])
def test_the_inner_loop_is_the_one_that_does_most_work(size, depth, is_epilogue):
    def schedule(sch):
        i, j, k = sch.get_loops("c")
        j, lane = sch.split(j, [None, 8])
        sch.reorder(j, k, lane)
        sch.parallel(i)
        for loop in (lane, sch.split(sch.get_loops("y")[1], [None, 8])[1]):
            sch.vectorize(loop)

    a, b, c = matmul(size, 2 * size, depth)
    y = te.compute(c.shape, lambda i, j: c[i, j] / (1 + te.exp(-c[i, j])), name="y")
    kernel = workbench.kernel([a, b, y], schedule, lambda a, b: (a @ b) / (1 + np.exp(-a @ b)), tolerance=1e-2)
    assert ("div" in kernel.inner_loop.text) == is_epilogue and kernel.inner_loop.text in kernel.source()


def test_a_sum_that_never_starts_is_refused():
    @T.prim_func
    def total(x: T.Buffer((8,), "float32"), y: T.Buffer((1,), "float32")):
        for i in range(8):
            y[0] = y[0] + x[i]

    with pytest.raises(CheckError, match=r"T\.init"):
        workbench.kernel(total)


def test_the_inner_loop_and_the_flops_are_those_of_the_schedule():
    def tiled(rows, sch):
        i, j, k = sch.get_loops("c")
        (tile, i), (panel, j) = sch.split(i, [None, rows]), sch.split(j, [None, 8])
        sch.reorder(tile, panel, k, i, j)
        sch.reverse_compute_at(result := sch.cache_write("c", 0, "local"), panel)
        for row, lane in ((i, j), sch.get_loops(result)[-2:]):
            sch.unroll(row)
            sch.vectorize(lane)
        sch.decompose_reduction("c", k)

    haswell = {"kind": "llvm", "mcpu": "haswell"}
    fits, spills = (workbench.kernel(matmul(48, 16, 200), functools.partial(tiled, n), None, haswell) for n in (8, 24))
    loop = fits.inner_loop
    assert (loop.loads * 8, loop.stores, loop.spills) == (loop.fmas * 9, 0, 0) and loop.fmas >= 8
    assert spills.inner_loop.spills > 0 and loop.text in fits.source() and "c_init" in fits.script()
    assert FunctionKernel.of("c", fits.sch.mod["main"]).flops == fits.flops == 2 * 48 * 16 * 200
    row = fits.roofline().iloc[0]
    assert row.intensity == fits.flops / fits.bytes and 0 < row.peak_share_low <= row.peak_share <= row.roofline_share


@pytest.mark.parametrize("seed", range(12))
def test_the_automatic_schedule_is_right_and_vectorised(seed):
    random = np.random.default_rng(seed)
    m, n, d = (int(random.choice([17, 24, 32, 48, 64, 67])) for _ in range(3))
    x, w, bias = te.placeholder((m, d)), te.placeholder((n, d)), te.placeholder((n,))
    image, filters = te.placeholder((1, 4, 6, n)), te.placeholder((m, 4, 3, 3))
    tensors = [
        lambda: matmul(m, n, d),
        lambda: [x, w, bias, topi.nn.relu(topi.nn.dense(x, w, bias))],
        lambda: [x, topi.nn.softmax(x)],
        lambda: [image, filters, topi.nn.conv2d_nchw(image, filters, 1, 1, 1)],
        lambda: [x, topi.max(x, 0), topi.sum(x, 1)],
        lambda: [x, topi.transpose(topi.exp(x)) * 2],
    ][seed % 6]()
    kernel = workbench.kernel(tensors, threads=1 + seed // 6)
    assert kernel.error < 1e-5 and kernel.sch.trace.insts


def test_a_function_that_is_scheduled_already_stays_so_and_is_checked_against_plain_loops():
    def racing(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.VECTORIZED, loop.body)

    @T.prim_func
    def running_sum(x: T.Buffer((9,), "float32"), y: T.Buffer((9,), "float32")):
        y[0] = x[0]
        for i in range(8):
            y[i + 1] = y[i] + x[i + 1]

    first, loop = running_sum.body.seq
    assert workbench.kernel(running_sum, reference=np.cumsum).error < 1e-6
    with pytest.raises(CheckError):
        workbench.kernel(running_sum.with_body(tirx.SeqStmt([first, racing(loop)])))


def test_over_rpc():
    with local_fleet(1, "board") as fleet:
        kernel = workbench.kernel(matmul(), reference=np.matmul, rpc_key="board", rpc_port=fleet.tracker.port)
        a, b = arrays(kernel)
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
        assert workbench.race({"it": kernel}, rounds=3).target[0].endswith("on board")


def test_on_opencl_with_buffers_and_with_textures(opencl_driver):
    kernel = workbench.kernel(doubled(8, 16), target="opencl")
    assert "__kernel" in kernel.source() and (kernel(np.ones((8, 16), "float32")) == 2).all()
    with pytest.raises(InputError, match="more than the device has"):
        workbench.kernel(doubled(2**16), lambda sch: sch.bind(*sch.get_loops("y"), "threadIdx.x"), target="opencl")
    schedule = notebook_names("texture_conv2d", "schedule")["schedule"]
    conv = TextureConv((), Layer(4, 4, 4, 4, 1), "texture_local", "float32", schedule, 0)
    kernel = workbench.kernel(
        conv.workload(),
        lambda sch: schedule(sch, Knobs(sch, {}), False),
        lambda data, filters: np.einsum("yxi,io->yxo", data[0, 0], filters[0, :, 0, 0])[None, None],
        "adreno",
    )
    assert "read_imagef" in kernel.source()


def test_under_the_arm_emulator():
    needs(not arm.reason_not_emulated(resolve_target("rk3399")), "`workbench get-emulators --arm`")
    kernel = workbench.kernel(matmul(depth=64), reference=np.matmul, target="rk3399")
    assert (kernel.evidence, kernel.inner_loop.spills) == ("emulated", 0) and "fmla" in kernel.inner_loop.text
    with pytest.raises(CheckError):
        workbench.kernel(matmul(), replaced(wrong), np.matmul, "rk3399")
    with pytest.raises(InputError, match="cannot time it"):
        kernel.tune()


def test_under_the_hexagon_emulator_times_are_modelled_from_packets():
    needs(not hexagon.reason_not_emulated(), "qemu-hexagon, llvm-mc and lld")

    def schedule(sch):
        _, j, k = sch.get_loops("c")
        sch.cache_read("c", "b", "global")  # needs an allocator
        j, lane = sch.split(j, [None, sch.sample_categorical([1, 32], [0.5, 0.5], decision=0)])
        sch.reorder(k, lane)
        sch.vectorize(lane)

    scalar = workbench.kernel(matmul(8, 64, 16, "int32"), schedule, np.matmul, "hexagon")
    best = scalar.tune(trials=4)
    assert best.counts.packets < scalar.counts.packets and set(best.trials.evidence) == {"modelled"}
    table = workbench.race({"scalar": scalar, "best": best}, rounds=6)
    assert table.ratio[1] == pytest.approx(best.counts.packets / scalar.counts.packets)
    assert set(table.evidence) == {"modelled"}
    with pytest.raises(InputError, match="only other emulated"):
        workbench.race({"emulated": best, "numpy": np.matmul})


def test_a_target_without_a_device_is_only_compiled():
    with pytest.warns(UserWarning, match="not run or checked"):
        kernel = workbench.kernel(matmul(), target="pixel2")
    assert kernel.evidence == "compiled" and "fmla" in kernel.source()
    with pytest.raises(InputError, match="only compiled"):
        kernel(*arrays(kernel))
