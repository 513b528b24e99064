"""`workbench bundle`: an export with TVM's runtime and a script, to be checked and timed where there is no TVM."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen
from tvm_ffi.libinfo import find_libtvm_ffi

from workbench.cli.bundled.program import CUBIN, RUNTIME
from workbench.cli.bundled.run import MODEL, MODEL_EXAMPLE
from workbench.common import host
from workbench.common.errors import InputError
from workbench.common.folders import Folder
from workbench.common.precisions import INT8, PRECISIONS
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.files import save_without_paths
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.opening import with_dtype
from workbench.runtime import cuda, nvrtc
from workbench.runtime.library import LIBRARY, SOURCES
from workbench.runtime.program import Program
from workbench.runtime.runnable import FEATURES
from workbench.runtime.targets import describe, is_gpu, is_native, triple_of

PACKAGE = Path(__file__).parents[1]
# The script takes copies of the modules that it imports, so that it checks and judges as the workbench does.
SCRIPT, COPIES = "cli.bundled.run", "support"
IMPORT = re.compile(r"^( *)from workbench\.([\w.]+) import (.*)", re.MULTILINE)


def bundle(source: str, folder: Path, **options: Any) -> Path:
    """Write a bundle of an exported folder, or of a model that is compiled with `options`. None means the default."""
    options = {name: value for name, value in options.items() if value is not None}
    files = Folder(folder, "bundle")
    files.require_ours_or_empty("a bundle")
    if (path := Path(source).expanduser()).is_dir():
        if options:
            raise InputError(f"--{next(iter(options))} applies to a model, and {source} is compiled already")
        name, program, model = path.resolve().name, Program.load(path), None
        _require_bundled_target(program.target)
    else:
        program, model = _compiled(source, **options)
        name = model.name
    dtype = INT8 if model and model.is_quantised else options.get("dtype") or _dtype_of(program)
    if not program.example:
        raise InputError(f"{source} has no example to be checked against; compile it with example inputs")
    with files.replacing() as draft:
        program.write(draft)
        if not (draft / LIBRARY).exists():
            raise InputError(f"{source} has no linked library; install lld, and compile it again")
        if isinstance(model, TorchSource):  # for PyTorch to run
            save_without_paths(model.program, draft / MODEL)
            if dtype == INT8:
                model.example().save(draft / MODEL_EXAMPLE)
        _add_runtime(program, draft)
        _add_script(draft)
        (draft / "bundle.json").write_text(json.dumps(_about(name, program, dtype), indent=2) + "\n")
    return folder


def _require_bundled_target(target: tvm.target.Target) -> None:
    if target.kind.name not in ("llvm", "cuda"):
        raise InputError(f"target: TVM's wheel has no runtime for {target.kind.name}; a bundle is for a CPU or CUDA")
    if not is_native(target) or "linux" not in triple_of(target):
        raise InputError(
            f"target: a bundle takes this machine's TVM runtime, and must be for Linux on its kind of CPU, "
            f"not {triple_of(target)}; use an RPC server there"
        )


def _compiled(
    name: str, target: str | None = None, threads: int | None = None, calibration: Any = None, **options: Any
) -> tuple[Program, Source]:
    """Compile the model of this name or file. Return its program, and the model as it was before any quantising."""
    resolved = resolve_target(target, threads)
    _require_bundled_target(resolved)
    any_cpu = {"kind": "llvm", "mtriple": triple_of(resolved)} if is_gpu(resolved) else None  # to launch kernels
    settings = Settings.from_keywords(resolved, host=any_cpu, cache=True, **options)
    model = load_model(name)
    return compile(with_dtype(model, settings.dtype, calibration), settings), model


def _dtype_of(program: Program) -> str:
    """Infer the dtype, which an export does not store: from its kernels' families, or else from its tolerance."""
    if dtype := narrow_type(kernel.family for kernel in program.manifest.kernels.values()):
        return dtype
    tolerance = program.example and program.example.tolerance
    return next((dtype for dtype, each in PRECISIONS.items() if each.tolerance == tolerance), "float32")


def _add_runtime(program: Program, folder: Path) -> None:
    libraries = [Path(find_libtvm_ffi()), cuda.TVM_LIBRARIES / "libtvm_runtime.so"]
    if is_gpu(program.target):
        libraries += filter(None, [cuda.RUNTIME, cuda.cudart_file()])
        source = program.source()
        (folder / SOURCES["cuda"]).write_text(source)  # the first release's exports lack it
        if nvrtc.knows(architecture := program.target.attrs["arch"]):
            (folder / CUBIN).write_bytes(nvrtc.compile_source(source, architecture).cubin)
    (folder / RUNTIME).mkdir()
    for library in libraries:
        shutil.copy(library, folder / RUNTIME)


def _add_script(folder: Path) -> None:
    waiting = [SCRIPT]
    for module in waiting:
        relative = Path(*module.split(".")).with_suffix(".py")
        text = (PACKAGE / relative).read_text()
        copy = folder / "run.py" if module == SCRIPT else folder / COPIES / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(IMPORT.sub(rf"\1from {COPIES}.\2 import \3", text))
        for _, parent, names in IMPORT.findall(text):
            is_package = PACKAGE.joinpath(*parent.split(".")).is_dir()
            imported = [f"{parent}.{name}" for name in names.split(", ")] if is_package else [parent]
            waiting += [each for each in imported if each not in waiting]
    (folder / COPIES / "__init__.py").touch()  # or an installed package of that name would come first


def _about(name: str, program: Program, dtype: str) -> dict[str, Any]:
    target = program.target
    features = map(str, codegen.llvm_get_cpu_features(target.host if is_gpu(target) else target))
    return {
        "model": name,
        "target": describe(target),
        "architecture": target.attrs["arch"] if is_gpu(target) else "",
        "dtype": dtype,
        "threads": program.threads,
        "flops": program.flops,
        "system": host.machine()["system"],
        "cpu_features": sorted(FEATURES[name] for name in features if name in FEATURES),
        "versions": {package: version for package, version in host.versions().items() if "tvm" in package},
    }
