"""Adds to an export all that it needs to stand alone."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.target import codegen
from tvm_ffi.libinfo import find_libtvm_ffi

from workbench.common.errors import InputError
from workbench.common.folders import checksum
from workbench.common.shipped import ARM_ROOT
from workbench.runtime import cuda, nvrtc
from workbench.runtime.example import Example
from workbench.runtime.library import LIBRARY, SOURCES
from workbench.runtime.manifest import WEIGHTS, Manifest
from workbench.runtime.runnable import FEATURES
from workbench.runtime.signature import Signature
from workbench.runtime.standalone.ffi import CUBIN, EXTRA, LIBRARIES, RUNTIME
from workbench.runtime.standalone.interface_table import interface_table
from workbench.runtime.standalone.loader import ABOUT
from workbench.runtime.targets import is_gpu, is_native, parse_target, triple_of

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1]
COPIES = "support"  # the package that holds the modules which a script imports
IMPORT = re.compile(r"^( *)from workbench\.([\w.]+) import (.*)", re.MULTILINE)


def runtime_libraries(target: tvm.target.Target) -> list[Path]:
    """Return TVM's runtime for the target, or raise InputError if there is none."""
    if target.kind.name not in ("llvm", "cuda"):
        raise InputError(f"target: TVM's wheel has no runtime for {target.kind.name}; it has one for a CPU or CUDA")
    if is_native(target) and "linux" in triple_of(target):
        libraries = [Path(find_libtvm_ffi()), cuda.TVM_LIBRARIES / "libtvm_runtime.so"]
        return libraries + (list(filter(None, [cuda.RUNTIME, cuda.cudart_file()])) if is_gpu(target) else [])
    if is_gpu(target) or not re.fullmatch(r"aarch64-(\w+-)?linux-gnu", triple_of(target)):
        raise InputError(
            f"target: TVM's runtime is at hand for Linux on this kind of CPU or on 64-bit ARM, "
            f"not for {triple_of(target)}; use an RPC server there"
        )
    if not (ARM_ROOT / "lib" / EXTRA).exists():
        raise InputError("target: TVM's runtime for ARM is missing; `workbench get-emulators --arm` fetches it")
    return [ARM_ROOT / "lib" / name for name in LIBRARIES]


def add_standalone(
    folder: Path, manifest: Manifest, signature: Signature, example: Example | None, source: Callable[[], str]
) -> None:
    """The folder holds the export. `source` gives a GPU's code."""
    target = parse_target(manifest.target)
    libraries = runtime_libraries(target)
    if not (folder / LIBRARY).exists():
        cause = "install lld, and compile it again" if manifest.sites else "it only passes its inputs on"
        raise InputError(f"standalone: the program has no linked library; {cause}")
    if b"tvm.contrib." in (folder / LIBRARY).read_bytes():
        libraries.append(libraries[1].with_name(EXTRA))
    if example is None:
        raise InputError("standalone: the program has no example; compile it with example inputs")
    # A process loads a path only once, so each new program needs a new name.
    library = f"{RUNTIME}/program_{checksum(folder / LIBRARY):08x}.so"
    (folder / RUNTIME).mkdir()
    shutil.copy(folder / LIBRARY, folder / library)
    copies = [Path(shutil.copy(each, folder / RUNTIME)).relative_to(folder).as_posix() for each in libraries]
    features = map(str, codegen.llvm_get_cpu_features(target.host if is_gpu(target) else target))
    about: dict[str, Any] = {
        "machine": triple_of(target).split("-")[0],
        "cpu_features": sorted(FEATURES[name] for name in features if name in FEATURES),
        "architecture": target.attrs["arch"] if is_gpu(target) else "",
        "library": library,
        "checksums": {name: checksum(folder / name) for name in (WEIGHTS, library, *copies)},
    }
    (folder / ABOUT).write_text(json.dumps(about, indent=2) + "\n")
    copy_script("runtime.standalone.loader", folder / "loader.py")
    if is_gpu(target):
        (folder / SOURCES["cuda"]).write_text(text := source())  # the first release's exports lack it
        if nvrtc.knows(about["architecture"]):
            (folder / CUBIN).write_bytes(nvrtc.compile_source(text, about["architecture"]).cubin)
        return
    shutil.copytree(HERE / "c", folder, dirs_exist_ok=True)
    (folder / "interface.tsv").write_text(interface_table(manifest, signature, len(example.expected), about), "utf-8")
    (folder / "inputs").mkdir()
    for number, array in enumerate(example.inputs):
        np.save(folder / "inputs" / f"input{number}.npy", array)


def copy_script(module: str, path: Path) -> None:
    """Copy a module to this path, and beside it those of ours that it imports, directly or not."""
    waiting = [module]
    for each in waiting:
        relative = Path(*each.split(".")).with_suffix(".py")
        text = (PACKAGE / relative).read_text()
        copy = path if each == module else path.parent / COPIES / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(IMPORT.sub(rf"\1from {COPIES}.\2 import \3", text))
        for _, parent, names in IMPORT.findall(text):
            is_package = PACKAGE.joinpath(*parent.split(".")).is_dir()
            imported = [f"{parent}.{name}" for name in names.split(", ")] if is_package else [parent]
            waiting += [name for name in imported if name not in waiting]
    (path.parent / COPIES / "__init__.py").touch()  # or an installed package of that name would come first
