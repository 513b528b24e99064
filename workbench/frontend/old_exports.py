"""Opens an export of varying shapes in format 2. It kept its model's graph, to compile that for each new size."""

import json
from pathlib import Path

import torch

from workbench.common.errors import as_input_error
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.importers.pytorch import written_inputs
from workbench.frontend.models.files import read_pt2
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.program import Program
from workbench.runtime.ranges import Ranges


class _StoredGraph(TorchSource):
    """A graph that is decomposed already. It is its own reference."""

    def __init__(self, program: torch.export.ExportedProgram, inputs: Arrays) -> None:
        super().__init__(torch.nn.Module(), inputs, program)
        self.decomposed = program

    def run(self, inputs: Arrays) -> Outputs:
        return self.run_by_node(inputs)

    def side_effects(self, inputs: Arrays) -> tuple[Arrays, Outputs]:
        written, results = written_inputs(self.program), self.run_by_node(inputs, params={})
        after = dict(zip(written, results[len(results) - len(written) :], strict=True))
        return [after.get(number, each) for number, each in enumerate(inputs)], ()


def compiled_for_all_sizes(old: Program, folder: Path) -> Program:
    assert old.example
    with as_input_error(f"{folder} cannot be opened", OSError):
        stored = json.loads((folder / "ranges.json").read_bytes())
    source = _StoredGraph(read_pt2(folder / "graph.pt2"), old.example.inputs)
    source.ranges = Ranges.from_json(stored).renamed()
    return compile(
        source,
        Settings(old.target, stored["dtype"], check=stored["check"], disabled=tuple(old.manifest.disabled), cache=True),
    )
