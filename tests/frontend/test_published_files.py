"""Files as other tools write them, and modules that PyTorch has quantised."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import Function, assert_like_onnx_runtime, onnx_text
from onnx import helper, numpy_helper
from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn
from torch.ao import quantization

import workbench
from workbench.frontend.models.onnx_runtime import reference_session
from workbench.frontend.opening import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def some_bytes(*shape):
    return RANDOM.integers(0, 256, shape, "uint8")


def four_bits(kind, *shape):
    low = -8 if kind == onnx.TensorProto.INT4 else 0
    return helper.make_tensor("", kind, shape, RANDOM.integers(low, low + 16, np.prod(shape)).tolist())


class Fed:
    def __init__(self, array):
        self.array = array


def one_node(folder, operator, operands, outputs=("y",), **attributes):
    """The operands in `Fed` are the file's inputs, and the others its weights."""
    names = ["" if each is None else f"x{number}" for number, each in enumerate(operands)]
    fed, held = [], []
    for name, each in zip(names, operands, strict=True):
        if isinstance(each, Fed):
            fed.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.array.dtype), each.array.shape)
            )
        elif name:
            held.append(each if isinstance(each, onnx.TensorProto) else numpy_helper.from_array(np.asarray(each)))
            held[-1].name = name
    domain = "" if operator in ("SimplifiedLayerNormalization", "DequantizeLinear") else "com.microsoft"
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **attributes)], "g", fed, results, held
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), folder / "m.onnx")
    return folder / "m.onnx", *(each.array for each in operands if isinstance(each, Fed))


X, IDS, HEADS = Fed(floats(2, 3, 32)), Fed(np.int32([[3, 1, 4], [1, 5, 9]])), {"num_heads": 2}
MASK, PRESENT = Fed(np.int32([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])), ("y", "keys", "values")
QKV, ANGLES, PAST = (
    (floats(32, 96) / 6, floats(96)),
    (floats(9, 8), floats(9, 8)),
    [Fed(floats(2, 1, 2, 16)) for _ in "kv"],
)
LENGTHS = Fed(np.int32([4, 4])), np.int32(5)
NODES = [
    ("BiasGelu", [X, floats(32)], {}),
    ("FastGelu", [X, floats(32)], {}),
    ("QuickGelu", [X], {"alpha": 1.3}),
    ("SimplifiedLayerNormalization", [X, floats(32)], {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, Fed(floats(3, 32)), *floats(3, 32)], {"outputs": ("y", "", "", "sum")}),
    ("SkipSimplifiedLayerNormalization", [X, X, *floats(2, 32)], {"outputs": ("y", "", "", "sum")}),
    (
        "EmbedLayerNormalization",
        [IDS, None, floats(10, 8), floats(4, 8), None, *floats(2, 8), Fed(np.int32([[1, 1, 0], [1, 0, 0]]))],
        {"outputs": ("y", "lengths", "sum")},
    ),
    ("FusedMatMul", [X, Fed(floats(2, 5, 32))], {"alpha": 0.5, "transB": 1}),
    ("FusedMatMul", [X, Fed(floats(3, 2, 5))], {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [Fed(floats(3, 8)), floats(8, 4), floats(4)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    (
        "FusedConv",
        [Fed(floats(1, 2, 5, 5)), floats(4, 2, 3, 3), floats(4)],
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    ("Attention", [X, *QKV, Fed(np.int32([2, 3]))], HEADS),
    ("Attention", [X, *QKV, np.int32([3, 3, 0, 1]), None, Fed(floats(1, 2, 3, 3))], HEADS | {"scale": 0.4}),
    (
        "Attention",
        [X, *QKV, MASK, Fed(floats(2, 2, 2, 2, 16))],
        HEADS | {"unidirectional": 1, "outputs": ("y", "present")},
    ),
    ("MultiHeadAttention", [X, Fed(floats(2, 5, 32)), Fed(floats(2, 5, 16)), floats(80), MASK], HEADS),
    (
        "MultiHeadAttention",
        [X, X, X, None, None, None, *[Fed(floats(2, 2, 2, 16))] * 2],
        HEADS | {"unidirectional": 1, "outputs": PRESENT},
    ),
    ("RotaryEmbedding", [X, Fed(np.int64([2])), *ANGLES], {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [X, Fed(np.int64([[0, 1, 2], [5, 6, 8]])), *floats(2, 9, 4)],
        HEADS | {"rotary_embedding_dim": 8},
    ),
    (
        "GroupQueryAttention",
        [
            Fed(floats(1, 3, 64)),
            None,
            None,
            *[Fed(floats(1, 1, 2, 16)) for _ in "kv"],
            Fed(np.int32([4])),
            np.int32(5),
            *ANGLES,
        ],
        HEADS | {"kv_num_heads": 1, "do_rotary": 1, "local_window_size": 3, "softcap": 2.0, "outputs": PRESENT},
    ),
    (
        "MatMulNBits",
        [X, some_bytes(4, 2, 8), floats(8), some_bytes(4), None, floats(4)],
        {"K": 32, "N": 4, "block_size": 16},
    ),
    (
        "MatMulNBits",
        [Fed(floats(3, 40)), some_bytes(4, 3, 8), floats(4, 3), floats(4, 3)],
        {"K": 40, "N": 4, "block_size": 16},
    ),
    ("MatMulNBits", [X, some_bytes(4, 1, 32), floats(4)], {"K": 32, "N": 4, "block_size": 32, "bits": 8}),
    ("GatherBlockQuantized", [four_bits(onnx.TensorProto.INT4, 10, 32), IDS, floats(10, 2)], {"block_size": 16}),
    ("GatherBlockQuantized", [four_bits(onnx.TensorProto.UINT4, 10, 32), IDS, floats(10, 2)], {"block_size": 16}),
    ("GatherBlockQuantized", [some_bytes(10, 24), IDS, floats(10, 3), some_bytes(10, 2)], {"block_size": 16}),
    ("GatherBlockQuantized", [some_bytes(10, 16), IDS, floats(10, 2)], {"block_size": 16}),
    (
        "DequantizeLinear",
        [four_bits(onnx.TensorProto.UINT4, 32, 3), Fed(floats(2, 3)), four_bits(onnx.TensorProto.UINT4, 2, 3)],
        {"axis": 0, "block_size": 16},
    ),
]


@pytest.mark.parametrize(("operator", "operands", "attributes"), NODES, ids=[each[0] for each in NODES])
def test_an_operator_of_onnx_runtimes_own(operator, operands, attributes, tmp_path):
    path, *inputs = one_node(tmp_path, operator, operands, **attributes)
    program = assert_like_onnx_runtime(path, *inputs)
    program.example.check(open_source(path, inputs).run_by_node(inputs))  # which a check falls back on


@pytest.fixture(scope="module")
def optimised(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    bert = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.3, attn_implementation="eager"))
    inputs, path = (
        (torch.tensor([[4, 9, 7, 3]]), torch.tensor([[1, 1, 1, 0]])),
        tmp_path_factory.mktemp("bert") / "m.onnx",
    )
    torch.onnx.export(
        Function(lambda self, *x: self.bert(*x)[0], bert=bert).eval(), inputs, path, dynamo=False, opset_version=17
    )
    return lambda: optimize_model(str(path), "bert", num_heads=2, hidden_size=32), [each.numpy() for each in inputs]


@pytest.mark.parametrize("then", ["float16", "int8", "4 bits"])
def test_what_the_transformer_optimiser_and_the_tools_after_it_write(then, optimised, tmp_path):
    model, path = optimised[0](), tmp_path / "m.onnx"
    assert "SkipLayerNormalization" in {node.op_type for node in model.model.graph.node}
    if then == "float16":
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    if then == "4 bits":
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(model.model, block_size=16, accuracy_level=4)
        quantiser.process()
        model = quantiser.model
    onnx.save(model.model, path)
    if then == "int8":  # without VNNI, ONNX Runtime's sums saturate unless the weights have 7 bits
        quantize_dynamic(path, path, reduce_range=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    session, inputs = reference_session(str(path)), optimised[1]
    (wanted,) = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
    np.testing.assert_allclose(workbench.compile(path, inputs)(*inputs), wanted, atol=0.05 * np.abs(wanted).max())


def test_a_dynamically_quantised_lstm(tmp_path):
    module, x = Function(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(8, 8, bidirectional=True)), torch.randn(3, 1, 8)
    torch.onnx.export(module, (x,), path := tmp_path / "m.onnx", dynamo=False)
    quantize_dynamic(path, path, per_channel=True, reduce_range=True)
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load(path).graph.node}
    assert_like_onnx_runtime(path, x.numpy(), tolerance=0.03)


def test_weights_are_followed_into_the_hubs_blobs_and_nowhere_else(tmp_path):
    path, x = one_node(tmp_path, "BiasGelu", [X, floats(32)])
    for folder in (blobs := tmp_path / "blobs", snapshot := tmp_path / "snapshots" / "abc"):
        folder.mkdir(parents=True)
    onnx.save(onnx.load(path), snapshot / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name, blob in (("m.onnx", "1"), ("m.data", "2")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_like_onnx_runtime(snapshot / "m.onnx", x)
    (blobs / "2").rename(tmp_path / "private")
    with pytest.raises(workbench.InputError, match=r"keeps weights in m\.data, which is missing"):
        workbench.compile(snapshot / "m.onnx")
    (blobs / "2").symlink_to("../private")
    with pytest.raises(workbench.InputError, match="lies outside its folder"):
        workbench.compile(snapshot / "m.onnx")


def test_only_a_file_that_onnx_runtime_cannot_open_is_damaged(tmp_path):
    unsorted = onnx_text(
        tmp_path, "g (float[4] x) => (float[4] y) {y = Add(a, b) b = Neg(a) a = Exp(x)}".replace("Add", "Mul")
    )
    assert_like_onnx_runtime(unsorted, floats(4))
    for graph in ("{y = Add(x, y)}", "{y = Add(x, absent)}", "{y = Add(x, a) a = Neg(y)}"):
        with pytest.raises(workbench.InputError, match="damaged"):
            workbench.compile(onnx_text(tmp_path, f"g (float[4] x) => (float[4] y) {graph}"))


@pytest.mark.parametrize("takes_first", [False, True])
def test_a_branch_that_does_not_fit_these_shapes_is_refused_only_when_taken(takes_first, tmp_path):
    sides = ["a () => (float[] z) {z = Relu(x)}", "b () => (float[] z) {z = Add(x, past)}"][:: 1 if takes_first else -1]
    body = f"{{test = Greater(flag, zero) y = If(test) <then_branch = {sides[0]}, else_branch = {sides[1]}>}}"
    path = onnx_text(tmp_path, f"g (float[n] x, float[m] past, float flag) => (float[n] y) <float zero = {{0}}> {body}")
    x, past, flag = floats(3), floats(2), np.array(1 if takes_first else -1, "float32")
    program = assert_like_onnx_runtime(path, x, past, flag, dynamic_shapes=False)
    with pytest.raises(workbench.InputError, match=r"take a branch that was left out, since layer Add\(z\)"):
        program(x, past, -flag)


def test_modules_that_pytorch_has_quantised_run_in_integers():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 8)
    static = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    static.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    (observed := quantization.prepare(static))(torch.randn(8, 3, 8, 8))
    dynamic = quantization.quantize_dynamic(
        Function(lambda self, x: {"y": self.a(self.b(x[0])[0])}, a=nn.Linear(16, 8), b=nn.LSTM(8, 16))
    )
    for module in (quantization.convert(observed), dynamic):
        program, x = workbench.compile(module, torch.randn(1, 3, 8, 8)), torch.randn(1, 3, 8, 8)
        found, wanted = (each["y"] if module is dynamic else each for each in (program(x), module(x)))
        np.testing.assert_allclose(found, wanted, atol=0.04 * wanted.abs().max().item())
        assert "int8_dense" in {kernel.family for kernel in program.manifest.kernels.values()}


def test_a_quantised_module_that_branches_on_data_is_refused():
    module = Function(lambda self, x: self.dense(x if x.shape[0] > 1 and x.sum() > -1e3 else -x), dense=nn.Linear(8, 4))
    with pytest.raises(workbench.InputError, match="uses a tensor's value in Python"):
        workbench.compile(quantization.quantize_dynamic(module), torch.randn(2, 8))
