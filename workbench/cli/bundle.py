"""`workbench bundle`: a standalone export, with a script that checks and times it where there is no TVM."""

import json
from pathlib import Path
from typing import Any

from workbench.cli.bundle_script import MODEL, MODEL_EXAMPLE
from workbench.common import host
from workbench.common.errors import InputError
from workbench.common.folders import Folder
from workbench.common.precisions import GROUPED_BITS, PRECISIONS, QUANTISED
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.files import save_without_paths
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.opening import with_dtype
from workbench.runtime.program import Program
from workbench.runtime.standalone.writing import copy_script, runtime_libraries
from workbench.runtime.targets import describe, is_gpu, triple_of


def bundle(source: str, folder: Path, **options: Any) -> Path:
    """Write a bundle of an exported folder, or of a model that is compiled with `options`. None means the default."""
    options = {name: value for name, value in options.items() if value is not None}
    files = Folder(folder, "bundle")
    files.require_ours_or_empty("a bundle")
    if (path := Path(source).expanduser()).is_dir():
        if options:
            raise InputError(f"--{next(iter(options))} applies to a model, and {source} is compiled already")
        name, program, model = path.resolve().name, Program.load(path), None
    else:
        program, model = _compiled(source, **options)
        name = model.name
    dtype = (model and model.quantised_to) or options.get("dtype") or _dtype_of(program)
    if not program.example:
        raise InputError(f"{source} has no example to be checked against; compile it with example inputs")
    with files.replacing() as draft:
        program.write(draft, standalone=True)
        if isinstance(model, TorchSource):  # for PyTorch to run
            save_without_paths(model.program, draft / MODEL)
            if dtype in QUANTISED:
                model.example().save(draft / MODEL_EXAMPLE)
        copy_script("cli.bundle_script", draft / "run.py")
        (draft / "bundle.json").write_text(json.dumps(_about(name, program, dtype), indent=2) + "\n")
    return folder


def _compiled(
    name: str, target: str | None = None, threads: int | None = None, calibration: Any = None, **options: Any
) -> tuple[Program, Source]:
    """Compile the model of this name or file. Return its program, and the model as it was before any quantising."""
    resolved = resolve_target(target, threads)
    runtime_libraries(resolved)  # this refuses a target that has none, before the work of compiling
    any_cpu = {"kind": "llvm", "mtriple": triple_of(resolved)} if is_gpu(resolved) else None  # to launch kernels
    settings = Settings.from_keywords(resolved, host=any_cpu, cache=True, **options)
    model = load_model(name)
    return compile(with_dtype(model, settings.dtype, calibration), settings), model


def _dtype_of(program: Program) -> str:
    """Infer the dtype, which an export does not store: from its kernels' families, or else from its tolerance."""
    families = [kernel.family for kernel in program.manifest.kernels.values()]
    if dtype := next((each for each in GROUPED_BITS if each in " ".join(families)), narrow_type(families)):
        return dtype
    tolerance = program.example and program.example.tolerance
    return next((dtype for dtype, each in PRECISIONS.items() if each.tolerance == tolerance), "float32")


def _about(name: str, program: Program, dtype: str) -> dict[str, Any]:
    return {
        "model": name,
        "target": describe(program.target),
        "dtype": dtype,
        "flops": program.flops,
        "versions": {package: version for package, version in host.versions().items() if "tvm" in package},
    }
