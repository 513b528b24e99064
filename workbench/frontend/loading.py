"""`workbench.load`."""

from pathlib import Path

from workbench.runtime.program import Program


class LoadedProgram(Program):
    """A program that was read from a folder, perhaps by a process that has not imported the compiler."""

    def source(self) -> str:
        import workbench.compiler.backends  # noqa: F401  # this registers the pipelines that generate the code again

        return super().source()


def load(folder: str | Path) -> Program:
    """Open what `export` wrote. It holds native code, so load only folders that you trust.

    A folder that is damaged or is no export raises InputError, which names the file.
    """
    program, folder = LoadedProgram.load(folder), Path(folder)
    if "ranges.json" not in program.manifest.checksums:
        return program
    from workbench.frontend.old_exports import compiled_for_all_sizes  # only this needs PyTorch and the compiler

    return compiled_for_all_sizes(program, folder)
