"""TVM's `s_tir` pipeline in three parts. Without its GPU passes and those that LLVM repeats, it builds far faster."""

from tvm import tirx
from tvm.ir import Op
from tvm.ir.transform import Sequential
from tvm.s_tir import transform as blocks
from tvm.tirx import transform as loops

from workbench.compiler.passes.loops import mapping

Op.get("tirx.nearbyint").set_attr("TVectorizable", True)  # or a whole loop with it in would go lane by lane

flatten = Sequential(
    [
        blocks.CanonicalizeLoop(),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.StmtSimplify(),
        blocks.LowerOpaqueBlock(),
        loops.FlattenBuffer(),
        loops.BF16ComputeLegalize(),
        # LLVM's back end warns of this pragma.
        mapping(tirx.AttrStmt, lambda each, _: each.body if each.attr_key == "pragma_scope" else each),
    ]
)
vectorise = Sequential([loops.NarrowDataType(32), loops.VectorizeLoop(True)])
finish = Sequential(
    [
        loops.UnrollLoop(),
        loops.AnnotateEntryFunc(),
        loops.SplitHostDevice(),
        loops.MakePackedAPI(),
        loops.SkipAssert(),  # a program checks its inputs once; these checks would be most of a small kernel's code
        loops.BF16StorageLegalize(),
    ]
)
