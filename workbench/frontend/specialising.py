"""Compiles a program of varying shapes for one more size. This runs in a worker."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export.graph_signature import InputKind

from workbench.common.errors import CheckError, InputError
from workbench.common.files import replacing_folder
from workbench.compiler.choices import DIRECT, WINOGRAD
from workbench.compiler.records.record_files import choose_records
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.importers.pytorch import written_inputs
from workbench.frontend.models.files import read_pt2
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.manifest import Manifest
from workbench.runtime.ranges import Ranges
from workbench.runtime.targets import parse_target


class GraphSource(TorchSource):
    """The graph that a program of varying shapes keeps. Its reference is that graph, run by PyTorch."""

    def __init__(self, path: Path, inputs: Arrays) -> None:
        super().__init__(torch.nn.Module(), inputs, read_pt2(path))
        self.decomposed = self.program
        specs = [each for each in self.program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
        for number in self._numbers:
            if (value := specs[number].arg.value) != inputs[number]:
                raise InputError(f"input {number} is fixed at its example's value, {value}; got {inputs[number]}")

    def run(self, inputs: Arrays) -> Outputs:
        return self.run_by_node(inputs)

    def side_effects(self, inputs: Arrays) -> tuple[Arrays, Outputs]:
        written, results = written_inputs(self.program), self.run_by_node(inputs, params={})
        after = dict(zip(written, results[len(results) - len(written) :], strict=True))
        return [after.get(number, each) for number, each in enumerate(inputs)], ()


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
