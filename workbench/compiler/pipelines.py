"""Our back ends' passes, in the order that they run. `workbench.passes()` shows the descriptions to users."""

from tvm import relax, tirx
from tvm.relax import transform

from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.gpu import kernel as gpu
from workbench.compiler.kernels.texture import lowering as texture
from workbench.compiler.pass_manager import GraphPass, LoopPass, Pass, RelaxPass, StepPass, register_loop_passes
from workbench.compiler.passes import (
    bfloat16,
    bfloat16_lowering,
    chains,
    cpu_lowering,
    dot_products,
    exact_arithmetic,
    fast_algorithms,
    gpu_launches,
    grouped_weights,
    half_precision,
    in_place_state,
    integers,
    intrinsics,
    legalising,
    phases,
    prefetch,
    preparing,
    row_blocks,
    texels,
    varying_loops,
    vector_loads,
    volumes,
    whole_vectors,
)

_FOLDING = "weight_folding", "Folds batch norm and scales into the weights"
_HIDING = "hide_arithmetic", "Protects float arithmetic from TVM's simplifier"
_RESTORING = "restore_arithmetic", "Restores the protected arithmetic, so that NaN propagates"
_LEGALISING = "legalise", "Turns the remaining Relax operators into TensorIR"
_VECTOR_MATHS = "vector_maths", "Vectorises exp, log, sigmoid, tanh and erf"

_VOLUMES = GraphPass("volumes", "Convolves a volume as a batch of images, where that is better", volumes.run)
_GRAPH_START: list[Pass] = [
    GraphPass(*_FOLDING, preparing.fold_weights, optional=True),
    GraphPass("pool_order", "Swaps an average pool and a 1x1 convolution", preparing.order_pools, optional=True),
    GraphPass("exact_division", "Uses true division for a mean that is rounded or compared", preparing.exact_means),
    GraphPass("depthwise", "Gives depthwise convolutions their own kernel", preparing.find_depthwise, optional=True),
]
_GRAPH_END: list[Pass] = [
    GraphPass("in_place_concat", "Writes results straight into concatenations", preparing.in_place, optional=True),
    GraphPass("fusion", "Runs element-wise operators inside the kernel before them", preparing.fusible, optional=True),
]

CPU: list[Pass] = [
    # Each stretch of static operators is read into a graph.
    _VOLUMES,
    GraphPass("integers", "Computes a quantised model's layers in integers", integers.run, optional=True),
    GraphPass("byte_tables", "Uses lookup tables for costly 8-bit functions", integers.byte_tables, optional=True),
    GraphPass("grouped_weights", "Keeps weights that have groups in 4 or 8 bits", grouped_weights.run, optional=True),
    *_GRAPH_START,
    GraphPass("phases", "Splits a strided convolution, so that Winograd's algorithm applies", phases.run),
    GraphPass("winograd", "Picks Winograd convolution where it is cheaper", fast_algorithms.winograd, optional=True),
    GraphPass("strassen", "Picks Strassen's algorithm for large products", fast_algorithms.strassen, optional=True),
    GraphPass("single_columns", "Sums a product with one column along its rows", preparing.as_sums, optional=True),
    GraphPass("padding", "Pads the input of direct convolutions", preparing.pad_images),
    GraphPass("even_depth", "Lets attention of odd length use bfloat16", bfloat16.even_depth, optional=True),
    GraphPass("bfloat16_storage", "Stores what bfloat16 products read in 16 bits", bfloat16.store, optional=True),
    *_GRAPH_END,
    # The planner lays the graph out, and turns it into calls of kernels.
    StepPass("chains", "Fuses a convolution with the depthwise or pooling layer after it", chains.run, optional=True),
    StepPass("row_blocks", "Runs attention and normalisations a few rows at a time", row_blocks.run, optional=True),
    RelaxPass(*_LEGALISING, legalising.run),
    RelaxPass("in_place_state", "Updates a buffer's rows without copying it", in_place_state.run, optional=True),
    # Each kernel is scheduled.
    LoopPass("mark_rows", "Notes where the register tiles lie among rows that vary", varying_loops.mark_rows),
    LoopPass(*_HIDING, exact_arithmetic.hide),
    LoopPass("flatten", "Turns blocks into loops over flat buffers", cpu_lowering.flatten),
    LoopPass(*_RESTORING, exact_arithmetic.restore),
    LoopPass("count_tiles", "Ends the register tiles where rows that vary end", varying_loops.count_tiles),
    LoopPass("weight_prefetch", "Prefetches weights before they are used", prefetch.weights_ahead, optional=True),
    LoopPass("result_prefetch", "Prefetches the memory that a tile will write", prefetch.results_ahead, optional=True),
    LoopPass("edge_tiles", "Moves bounds tests out of register tiles", cpu_lowering.edge_tiles, optional=True),
    LoopPass("dot_products", "Uses instructions for bytes and bfloat16", dot_products.run, optional=True),
    LoopPass("tail_tiles", "Adds shorter tiles for the last of the rows that vary", varying_loops.tail_tiles),
    LoopPass("row_pairs", "Gives two rows at once to an instruction that takes them", dot_products.pair_rows),
    LoopPass("size_division", "Divides by sizes that vary with a product and a shift", varying_loops.divide_by_sizes),
    LoopPass("short_vectors", "Handles an axis that may be shorter than a vector", varying_loops.short_vectors),
    LoopPass(*_VECTOR_MATHS, intrinsics.vector_maths, optional=True),
    LoopPass(
        "float_rounding", "Skips the bytes that a kernel would widen again", intrinsics.rounding_in_place, optional=True
    ),
    LoopPass("stack_buffers", "Puts small local buffers on the stack", cpu_lowering.stack_buffers),
    LoopPass("vectorise", "Turns vectorised loops into vector operations", cpu_lowering.vectorise),
    LoopPass("bfloat16", "Converts between bfloat16 and float32", bfloat16_lowering.convert),
    LoopPass("short_strides", "Loads whole vectors, and picks from them", vector_loads.short_strides, optional=True),
    LoopPass("wide_addresses", "Computes addresses in 64 bits", cpu_lowering.wide_addresses, optional=True),
    LoopPass("work_stealing", "Lets a finished thread help the others", cpu_lowering.work_stealing, optional=True),
    LoopPass("any_alignment", "Lets inputs lie at any address", vector_loads.any_alignment),
    LoopPass("unroll", "Unrolls loops, and wraps each kernel for the VM", cpu_lowering.finish),
]
register_loop_passes(PIPELINE, CPU)

STOCK_SPACE_PIPELINE = "stock_space"  # exports store this name
# For the schedules of TVM's own rules on a CPU. TVM's lowering takes over twice as long, and gives slower code.
STOCK_SPACE: list[Pass] = [
    LoopPass("flatten", "Turns blocks into loops over flat buffers", cpu_lowering.flatten_then_simplify),
    LoopPass("one_thread", "Drops parallel loops if there is one thread", cpu_lowering.serial_on_one_thread),
    LoopPass("long_fills", "Clears a large tile in the order of memory", whole_vectors.long_fills),
    LoopPass("sums_in_registers", "Keeps a tile of sums in whole registers", whole_vectors.sums_in_registers),
    LoopPass("masked_registers", "Cuts vectors into registers, and masks the last", whole_vectors.masked_registers),
    LoopPass(*_VECTOR_MATHS, intrinsics.vector_maths),
    LoopPass("vectorise", "Turns vectorised loops into vector operations", tirx.transform.VectorizeLoop(True)),
    LoopPass("stack_buffers", "Puts small buffers on the stack", cpu_lowering.stack_all_buffers),
    LoopPass("unroll", "Unrolls loops, and wraps each kernel for the VM", cpu_lowering.finish),
]
register_loop_passes(STOCK_SPACE_PIPELINE, STOCK_SPACE)

_HIDE_ON_GPU = LoopPass(*_HIDING, exact_arithmetic.hide_on_gpu)
_RESTORE_ON_GPU = LoopPass(*_RESTORING, exact_arithmetic.restore_on_gpu, is_last=True)

GPU: list[Pass] = [
    _VOLUMES,
    *_GRAPH_START,
    *_GRAPH_END,
    StepPass("split_depth", "Splits a small product's sum among blocks", gpu_launches.split_depth, optional=True),
    StepPass("row_launches", "Runs a softmax or normalisation in one launch", gpu_launches.join_rows, optional=True),
    RelaxPass(*_LEGALISING, legalising.run),
    LoopPass("launch_bounds", "Keeps CUDA kernels from spilling registers", gpu_launches.launch_bounds, optional=True),
    _HIDE_ON_GPU,
    LoopPass("hide_edges", "Keeps a tile's buffers from following sizes that vary", varying_loops.hide_edges),
    LoopPass("size_division", "Divides by sizes that vary without testing signs", varying_loops.truncate_division),
    LoopPass("lower", "Runs TVM's default lowering", tirx.get_tir_pipeline("default")[0]),
    _RESTORE_ON_GPU,
]
register_loop_passes(gpu.PIPELINE, GPU)

_EVALUATING = [transform.FoldConstant(), transform.CanonicalizeBindings(), transform.DeadCodeElimination()]
_FOLD_CONSTANTS = RelaxPass("fold_constants", "Computes constant expressions once", _EVALUATING)
_DISPATCHING = [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan()]
_FUSING = [transform.FuseOps(), transform.FuseTIR()]
_GPU_START: list[Pass] = [
    RelaxPass("half_precision", "Stores tensors in float16, if the dtype asks for it", half_precision.run),
    RelaxPass("dispatch", "Uses TVM's GPU code for sorts, scans and sampling", _DISPATCHING),
]
_GPU_FUSION = RelaxPass("fusion", "Fuses operators by TVM's rules", _FUSING, optional=True)
_TVM_LEGALISING = [transform.LegalizeOps(), transform.AnnotateTIROpPattern(), transform.FoldConstant()]

DLIGHT: list[Pass] = [_FOLD_CONSTANTS, *_GPU_START, RelaxPass(*_LEGALISING, _TVM_LEGALISING), _GPU_FUSION]

_LOWER_TEXTURES = LoopPass("lower", "Runs TVM's Adreno lowering, with a fix for its texture stores", texture.lower)

TEXTURE: list[Pass] = [
    _FOLD_CONSTANTS,
    RelaxPass(*_FOLDING, texels.fold_weights, optional=True),
    RelaxPass("whole_texels", "Pads channels to a multiple of four", texels.fill_texels, optional=True),
    *_GPU_START,
    RelaxPass("texel_layout", "Lays images out in texels of four channels", texels.convert),
    RelaxPass("choose_scopes", "Decides which tensors are textures", texels.choose_scopes),
    RelaxPass(*_LEGALISING, texels.legalise),
    _GPU_FUSION,
    RelaxPass("apply_scopes", "Gives each kernel the memory scopes of its tensors", texels.apply_scopes),
    _HIDE_ON_GPU,
    _LOWER_TEXTURES,
    _RESTORE_ON_GPU,
]
register_loop_passes(texture.TEXTURE_PIPELINE, TEXTURE)
register_loop_passes(texture.STOCK_TEXTURE_PIPELINE, [_LOWER_TEXTURES])
