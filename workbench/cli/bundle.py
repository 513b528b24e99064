"""`workbench bundle`: an export with TVM's runtime and a script, to be checked and timed where there is no TVM."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen
from tvm_ffi.libinfo import find_libtvm_ffi

from workbench.cli.bundled.contenders import CUBIN, MODEL, RUNTIME
from workbench.common import host
from workbench.common.files import replacing_folder
from workbench.common.precisions import PRECISIONS
from workbench.errors import InputError
from workbench.measure.results import RESULT_COLUMNS
from workbench.runtime import cuda, nvrtc
from workbench.runtime.library import LIBRARY, SOURCES
from workbench.runtime.program import Program
from workbench.targets import describe, is_gpu, is_native, resolve_target, triple_of

PACKAGE = Path(__file__).parents[1]
# The script takes copies of the modules that it imports, so that it checks and judges as the workbench does.
SCRIPT, COPIES = "cli.bundled.run", "support"
IMPORT = re.compile(r"^from workbench\.([\w.]+) import (.*)", re.MULTILINE)
COLUMNS = [*RESULT_COLUMNS, "spread", "speedup", "speedup_low", "speedup_high", "verdict"]
# Those that LLVM and Linux name alike, but for underscores.
VECTOR_SETS = {"avx", "avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512bw", "avx512vl", "avx512vbmi", "avx512vnni"}


def bundle(source: str, folder: Path, **options: Any) -> Path:
    """`source` is an exported folder, or a model to compile with `options`, of which None means the default."""
    options = {name: value for name, value in options.items() if value is not None}
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder")
    if (path := Path(source).expanduser()).is_dir():
        if options:
            raise InputError(f"--{next(iter(options))} applies to a model, and {source} is compiled already")
        name, program, model = path.resolve().name, Program.load(path), None
        _require_bundled_target(program.target)
    else:
        name, program, model = _compiled(source, **options)
    if not program.example:
        raise InputError(f"{source} has no example to be checked against; compile it with example inputs")
    with replacing_folder(folder) as draft:
        program.write(draft)
        if not (draft / LIBRARY).exists():
            raise InputError(f"{source} has no linked library; install lld, and compile it again")
        if model:
            import torch

            torch.export.save(model, draft / MODEL)
        _add_runtime(program, draft)
        _add_script(draft)
        (draft / "bundle.json").write_text(json.dumps(_about(name, program), indent=2) + "\n")
    return folder


def _require_bundled_target(target: tvm.target.Target) -> None:
    if target.kind.name not in ("llvm", "cuda"):
        raise InputError(f"target: TVM's wheel has no runtime for {target.kind.name}; a bundle is for a CPU or CUDA")
    if not is_native(target) or "linux" not in triple_of(target):
        raise InputError(
            f"target: a bundle takes this machine's TVM runtime, and must be for Linux on its kind of CPU, "
            f"not {triple_of(target)}; use an RPC server there"
        )


def _compiled(source: str, target: str | None = None, threads: int | None = None, **options: Any) -> Any:
    """The model's name, its program, and its form for PyTorch, which an ONNX file lacks."""
    _require_bundled_target(resolved := resolve_target(target, threads))
    if is_gpu(resolved):  # the code that launches kernels must suit any CPU
        resolved = resolve_target(resolved, host={"kind": "llvm", "mtriple": triple_of(resolved)})
    # Imported late: the model libraries take seconds.
    from workbench.api.compiling import compile
    from workbench.models.catalog import load_model

    model = load_model(source)
    program = compile(model.source, model.inputs, resolved, **options)
    return model.name, program, model.program


def _add_runtime(program: Program, folder: Path) -> None:
    libraries = [Path(find_libtvm_ffi()), cuda.TVM_LIBRARIES / "libtvm_runtime.so"]
    if is_gpu(program.target):
        libraries += filter(None, [cuda.RUNTIME, cuda.cudart_file()])
        (folder / SOURCES["cuda"]).write_bytes((source := program.source()).encode())  # the first exports lack it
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
        copy.write_text(IMPORT.sub(rf"from {COPIES}.\1 import \2", text))
        for parent, names in IMPORT.findall(text):
            is_package = PACKAGE.joinpath(*parent.split(".")).is_dir()
            imported = [f"{parent}.{name}" for name in names.split(", ")] if is_package else [parent]
            waiting += [each for each in imported if each not in waiting]
    (folder / COPIES / "__init__.py").touch()  # or an installed package of that name would come first


def _about(name: str, program: Program) -> dict[str, Any]:
    target, tolerance = program.target, program.example and program.example.tolerance
    features = map(str, codegen.llvm_get_cpu_features(target.host if is_gpu(target) else target))
    return {
        "model": name,
        "target": describe(target),
        "architecture": target.attrs["arch"] if is_gpu(target) else "",
        "dtype": next((dtype for dtype, each in PRECISIONS.items() if each.tolerance == tolerance), "float32"),
        "threads": program.threads,
        "flops": program.flops,
        "system": host.machine()["system"],
        "cpu_features": sorted(VECTOR_SETS.intersection(features)),
        "versions": {package: version for package, version in host.versions().items() if "tvm" in package},
        "columns": COLUMNS,
    }
