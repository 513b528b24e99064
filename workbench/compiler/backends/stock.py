"""TVM's own pipeline, on any target: the baseline `stock_tvm`, a Relax module's reference, and the stock space."""

from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from workbench.compiler.backends.base import WholeModuleBackend
from workbench.compiler.ir import bindings_in, generic_pipeline, op_name
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.lowering import STOCK_TEXTURE_PIPELINE
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import RelaxPass
from workbench.compiler.pipelines import STOCK_SPACE_PIPELINE
from workbench.compiler.plan import Plan, sequences_in
from workbench.runtime.targets import is_gpu


@dataclass(frozen=True)
class _StockTextureKernel(FunctionKernel):
    pipeline = STOCK_TEXTURE_PIPELINE  # as TVM ships it, its lowering of textures gives wrong code


@dataclass(frozen=True)
class _SearchedKernel(FunctionKernel):
    pipeline = STOCK_SPACE_PIPELINE


def _default_passes(options: Options) -> list[Any]:
    """Returns TVM's default passes. On a GPU they also schedule the kernels, and on a CPU nothing does."""
    target = options.target
    pipeline = relax.backend.adreno.pipeline if "adreno" in target.keys else generic_pipeline(target)
    dispatch, legalise = pipeline.library_dispatch_passes(target), pipeline.legalize_passes(target)
    if is_gpu(target):
        return [*dispatch, *legalise]
    # Some operators legalise to others, and a reshape is no kernel to be tuned.
    tidy = [relax.transform.DeadCodeElimination(), relax.transform.RewriteDataflowReshape()]
    return [*dispatch, relax.transform.LegalizeOps(), *legalise, *tidy]


class StockBackend(WholeModuleBackend):
    """It is not registered, so it runs only where it is asked for."""

    passes = (RelaxPass("stock", "Runs TVM's default pipeline for the target", _default_passes),)

    def kernel_of(self, name: str, function: tvm.tirx.PrimFunc, target: tvm.target.Target) -> FunctionKernel:
        return (_StockTextureKernel if "texture" in target.keys else FunctionKernel).of(name, function)


class StockSpaceBackend(StockBackend):
    """The kernels of TVM's pipeline for a CPU, prepared for a search by TVM's own rules."""

    def kernel_of(self, name: str, function: tvm.tirx.PrimFunc, target: tvm.target.Target) -> FunctionKernel:
        return _SearchedKernel.of(name, function)

    def plan(self, options: Options) -> Plan:
        """Makes the weights parameters. A study builds dozens of programs, and would compile constants into each."""
        plan, builder, parameters, views, weights = super().plan(options), relax.BlockBuilder(), [], [], []

        def lifted(constant: Any) -> Any:
            if not _is_weight(constant):
                return constant
            weights.append(data := constant.value.numpy())
            parameters.append(relax.Var(f"weight{len(weights)}", relax.TensorType((data.size,), "float32")))
            view = builder.normalize(relax.op.reshape(parameters[-1], data.shape))
            views.append(relax.VarBinding(relax.Var(f"view{len(weights)}", view.ty), view))
            return views[-1].var

        calls = [each.value for each in bindings_in(*sequences_in(plan.module))]
        calls = [call for call in calls if op_name(call).startswith("relax.call_tir")]
        sites = [
            replace(site, weight_operands=tuple(at for at, each in enumerate(call.args[1].fields) if _is_weight(each)))
            for site, call in zip(plan.sites, calls, strict=True)
        ]
        main = plan.module["main"]
        body = tvm_ffi.structural_map(main.body, (tvm.ir.GenericConst, lifted))
        body = relax.SeqExpr([relax.BindingBlock(views), *body.blocks], body.body)
        main = relax.Function([*main.params, *parameters], body, main.ret_ty, main.is_pure, main.attrs)
        plan.module["main"] = builder.normalize(main)
        return replace(plan, sites=sites, weights=weights)


def _is_weight(value: Any) -> bool:
    is_tensor = isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType)
    return is_tensor and value.ty.ndim > 0 and str(value.ty.dtype) == "float32"
