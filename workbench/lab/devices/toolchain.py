"""The assembler, linker and CUDA compiler, called on files in a folder."""

import subprocess
import tempfile
from pathlib import Path

from workbench.common.errors import RunError, first_line
from workbench.common.host import find_tool
from workbench.runtime import nvrtc

TOOL_SECONDS = 600


def run_tool(name: str, *arguments: str | Path, folder: Path) -> str:
    if not (tool := find_tool(name)):
        raise RunError(f"{name} is missing; `make env` installs it with conda, as do LLVM's packages")
    done = subprocess.run([tool, *arguments], cwd=folder, capture_output=True, text=True, timeout=TOOL_SECONDS)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line or "fatal" in line]
        raise RunError(first_line("\n".join(errors) or done.stderr))
    return done.stdout


def assemble(source: str, name: str, *flags: str, folder: Path) -> Path:
    (folder / f"{name}.s").write_text(source)
    run_tool("llvm-mc", *flags, "-filetype=obj", f"{name}.s", "-o", f"{name}.o", folder=folder)
    return folder / f"{name}.o"


def check_cuda(source: str, architecture: str) -> str:
    """Compile CUDA source, which TVM writes but never checks. Return a sentence that says what was checked."""
    if nvrtc.knows(architecture):
        nvrtc.compile_source(source, architecture)
        return f"{nvrtc.name()} accepts the source for {architecture}"
    if not find_tool("nvcc"):
        reason = nvrtc.reason_missing() or f"{nvrtc.name()} does not know {architecture}"
        return f"its CUDA source is unchecked, since there is no nvcc, and {reason}"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernels.cu").write_text(source)
        known = run_tool("nvcc", "--list-gpu-code", folder=Path(scratch)).split()
        is_known = architecture.rstrip("af") in known  # sm_90a is sm_90 with more instructions
        flags = [f"-arch={architecture}"] if is_known else []
        run_tool("nvcc", "--ptx", *flags, "kernels.cu", folder=Path(scratch))
    if is_known:
        return f"nvcc accepts the source for {architecture}"
    return f"this nvcc does not know {architecture}, and accepts the source for its default architecture"
