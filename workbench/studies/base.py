"""What every study of one model starts from."""

import functools
import tempfile
from pathlib import Path

from workbench.checking import TOLERANCES
from workbench.compiler.program import Example
from workbench.devices.limits import Limits, measure_limits
from workbench.models.catalog import load_model
from workbench.models.networks import Options
from workbench.search.records import WINNERS, Record, read_records
from workbench.session import Run
from workbench.targets import describe, require_runnable, resolve_target


class ModelStudy:
    def __init__(self, run: Run) -> None:
        self.run, self.parameters = run, (given := run.parameters)
        self.target = resolve_target(given.target, given.threads)
        require_runnable(self.target)
        self.threads = int(self.target.attrs["num-cores"])
        run.note(target=str(self.target), threads=self.threads)
        self.known_records = self.read_records(WINNERS)
        run.progress(f"Importing {given.model} for {describe(self.target)}")
        options = Options(given.batch, given.input_size, given.sequence_length, given.pretrained)
        shapes = [[int(size) for size in shape.split("x")] for shape in given.input_shapes]
        self.model = load_model(given.model, options, shapes, given.seed)
        self.example = Example(self.model.inputs, self.model.expected, TOLERANCES[given.dtype])
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        self.scratch = Path(self._scratch.name)

    @functools.cached_property
    def limits(self) -> Limits:
        return measure_limits(self.target)

    def read_records(self, part: str) -> list[Record]:
        return read_records(self.parameters.records, part) if self.parameters.records else []
