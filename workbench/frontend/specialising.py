"""Compiles a program of varying shapes for one more size. This runs in a worker."""

from collections.abc import Sequence
from pathlib import Path

from workbench.common.errors import CheckError, InputError
from workbench.common.files import replacing_folder
from workbench.compiler.choices import DIRECT, WINOGRAD
from workbench.compiler.records.record_files import choose_records
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.models.symbolic import GraphSource
from workbench.runtime.checking import Arrays
from workbench.runtime.manifest import Manifest
from workbench.runtime.ranges import Ranges
from workbench.runtime.targets import parse_target


def specialise(
    graph: Path, inputs: Arrays, example: Arrays, like: Manifest, ranges: Ranges, digests: Sequence[str], folder: Path
) -> None:
    """Write the program for the shapes of `inputs` into `folder`, without the weights that have these digests.

    It is built and checked on `example`, which has the same shapes, so that it holds no data from the caller. If
    `example` is not a valid input, `inputs` are used instead.
    """
    target = parse_target(like.target)
    records = choose_records(None, shipped_for=target if ranges.pretuned else None)
    algorithms = like.packings | {WINOGRAD: DIRECT}
    settings = Settings(target, ranges.dtype, records, ranges.check, tuple(like.disabled), algorithms=algorithms)
    try:
        program = compiling.compile(GraphSource(graph, example), settings)
        program.checked(inputs)
    except (InputError, CheckError):
        program = compiling.compile(GraphSource(graph, inputs), settings)
    with replacing_folder(folder) as draft:
        program.borrowing(digests).write(draft)
