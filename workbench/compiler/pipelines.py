"""Every back end's passes, in the order that they run."""

from tvm import tirx

from workbench.compiler import passes
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.gpu import kernel as gpu
from workbench.compiler.kernels.texture import lowering as texture
from workbench.compiler.pass_manager import GraphPass, LoopPass, Pass, RelaxPass, StepPass, register_loop_passes

_GRAPH_START: list[Pass] = [
    GraphPass("weight_folding", "Folds batch norm and scales into weights", passes.weight_folding.run, optional=True),
    GraphPass("pool_order", "Swaps an average pool and a pointwise convolution", passes.pool_order.run, optional=True),
    GraphPass("exact_division", "Makes a mean divide where its last bit could matter", passes.exact_division.run),
    GraphPass("depthwise", "Gives depthwise convolutions their own kernel", passes.depthwise.run, optional=True),
]
_GRAPH_END: list[Pass] = [
    GraphPass("in_place_concat", "Writes straight into concatenations", passes.in_place_concat.run, optional=True),
    GraphPass("fusion", "Runs element-wise operators inside the kernel before them", passes.fusion.run, optional=True),
]
_BETWEEN = RelaxPass("legalise", "Turns the operators between those stretches into TensorIR", passes.legalising.run)

CPU: list[Pass] = [
    # Each stretch of static operators is read into a graph.
    GraphPass("integers", "Computes a quantised model's layers in integers", passes.integers.run, optional=True),
    GraphPass("byte_tables", "Looks up costly functions of 8-bit tensors", passes.byte_tables.run, optional=True),
    *_GRAPH_START,
    GraphPass("winograd", "Picks Winograd convolution where it is cheaper", passes.winograd.run, optional=True),
    GraphPass("strassen", "Picks Strassen's algorithm for large products", passes.strassen.run, optional=True),
    GraphPass("padding", "Pads the input of direct convolutions", passes.padding.run),
    *_GRAPH_END,
    # The planner lays the graph out, and turns it into calls of kernels.
    StepPass("chains", "Runs convolutions and the window between them row by row", passes.chains.run, optional=True),
    StepPass(
        "row_blocks", "Runs attention and normalisations a few rows at a time", passes.row_blocks.run, optional=True
    ),
    _BETWEEN,
    RelaxPass("in_place_state", "Updates rows of state where they lie", passes.in_place_state.run, optional=True),
    # Each kernel is scheduled.
    LoopPass("hide_arithmetic", "Hides from TVM's simplifier what it would get wrong", passes.exact_arithmetic.hide),
    LoopPass("flatten", "Turns blocks into loops over flat buffers", passes.tvm_lowering.flatten),
    LoopPass("restore_arithmetic", "Puts the hidden arithmetic back, with NaN kept", passes.exact_arithmetic.restore),
    LoopPass("weight_prefetch", "Fetches weights ahead of their use", passes.weight_prefetch.run, optional=True),
    LoopPass("result_prefetch", "Fetches an epilogue's lines ahead", passes.result_prefetch.run, optional=True),
    LoopPass("edge_tiles", "Takes bounds tests out of register tiles", passes.edge_tiles.run, optional=True),
    LoopPass("dot_products", "Sums bytes with VNNI, sdot or AVX2", passes.dot_products.run, optional=True),
    LoopPass("vector_maths", "Computes exp, sigmoid, tanh and erf in vectors", passes.vector_maths.run, optional=True),
    LoopPass("stack_buffers", "Puts small local buffers on the stack", passes.stack_buffers.run),
    LoopPass("vectorise", "Turns vectorised loops into vector operations", passes.tvm_lowering.vectorise),
    LoopPass("wide_addresses", "Adds up addresses in 64 bits", passes.wide_addresses.run, optional=True),
    LoopPass("work_stealing", "Lets a thread that is done help the others", passes.work_stealing.run, optional=True),
    LoopPass("unroll", "Unrolls loops, and wraps each kernel for the VM", passes.tvm_lowering.finish),
]
register_loop_passes(PIPELINE, CPU)

_HIDE = LoopPass("hide_arithmetic", "Hides from TVM's simplifier what it would get wrong", passes.gpu_arithmetic.hide)
_RESTORE = LoopPass(
    "restore_arithmetic", "Puts the hidden arithmetic back, with NaN kept", passes.gpu_arithmetic.restore, is_last=True
)

GPU: list[Pass] = [
    *_GRAPH_START,
    *_GRAPH_END,
    StepPass("split_depth", "Shares a small product's depth among blocks", passes.split_depth.run, optional=True),
    StepPass("row_launches", "Runs a softmax or normalisation in one launch", passes.row_launches.run, optional=True),
    _BETWEEN,
    LoopPass("launch_bounds", "Keeps CUDA kernels from spilling registers", passes.launch_bounds.run, optional=True),
    _HIDE,
    LoopPass("lower", "TVM's own lowering", tirx.get_tir_pipeline("default")[0]),
    _RESTORE,
]
register_loop_passes(gpu.PIPELINE, GPU)

_FOLD_CONSTANTS = RelaxPass("fold_constants", "Computes what depends on no input", passes.tvm_relax.fold_constants)
_GPU_START: list[Pass] = [
    RelaxPass("half_precision", "Stores tensors in float16, if the dtype asks for it", passes.half_precision.run),
    RelaxPass("dispatch", "Gives sorts, scans and sampling TVM's GPU code", passes.tvm_relax.dispatch_libraries),
]
_GPU_FUSION = RelaxPass("fusion", "Fuses operators by TVM's rules", passes.tvm_relax.fuse, optional=True)

DLIGHT: list[Pass] = [
    _FOLD_CONSTANTS,
    *_GPU_START,
    RelaxPass("legalise", "Turns operators into TensorIR", passes.tvm_relax.legalise),
    _GPU_FUSION,
]

_LOWER_TEXTURES = LoopPass("lower", "TVM's lowering for Adreno, with its stores mended", texture.lower)

TEXTURE: list[Pass] = [
    _FOLD_CONSTANTS,
    RelaxPass(
        "weight_folding",
        "Folds batch norm and scales into weights",
        passes.texel_convolutions.fold_weights,
        optional=True,
    ),
    RelaxPass(
        "whole_texels", "Fills channels up to a multiple of four", passes.texel_convolutions.fill_texels, optional=True
    ),
    *_GPU_START,
    RelaxPass("texel_layout", "Lays images out in texels of four channels", passes.texel_layout.convert),
    RelaxPass("choose_scopes", "Decides which tensors are textures", passes.texel_layout.choose_scopes),
    RelaxPass("legalise", "Turns operators into TensorIR", passes.texel_layout.legalise),
    _GPU_FUSION,
    RelaxPass("apply_scopes", "Gives each kernel the memory scopes of its tensors", passes.texel_layout.apply_scopes),
    _HIDE,
    _LOWER_TEXTURES,
    _RESTORE,
]
register_loop_passes(texture.TEXTURE_PIPELINE, TEXTURE)
register_loop_passes(texture.STOCK_TEXTURE_PIPELINE, [_LOWER_TEXTURES])

STOCK: list[Pass] = [RelaxPass("stock", "TVM's default pipeline for the target", passes.tvm_relax.stock)]
