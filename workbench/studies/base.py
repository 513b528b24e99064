"""What every study starts from. A constructor does no work: each step runs when it is first asked for."""

import functools
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import tvm

from workbench.common.errors import InputError
from workbench.common.precisions import INT8
from workbench.compiler.backends.base import backend_for
from workbench.compiler.build import build
from workbench.compiler.network import Network
from workbench.compiler.plan import Plan
from workbench.compiler.planning import require_precision
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.calibration_inputs import shuffled
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.reports.parameters.declarations import Common, Models, OneModel
from workbench.reports.session.run import Run
from workbench.runtime.example import Example, coarse_error
from workbench.runtime.manifest import EXAMPLE
from workbench.runtime.program import Program
from workbench.runtime.targets import parse_target

if TYPE_CHECKING:
    from workbench.frontend.models.model import Model

OTHER_WEIGHTS = 0.02  # a smaller change in the output could be a quantised model's rounding
Parameters = TypeVar("Parameters", bound=Common)
ModelParameters = TypeVar("ModelParameters", bound=OneModel)


def import_model(name: str, given: Models) -> "Model":
    # Imported late: the model libraries take seconds, and a fault in the target or tracker should show first.
    from workbench.frontend.models.catalog import load_model
    from workbench.frontend.models.networks import Options

    options = Options(given.batch, given.input_size, given.sequence_length, given.pretrained)
    shapes = [[int(size) for size in shape.split("x")] for shape in given.input_shapes]
    return load_model(name, options, shapes, given.seed)


def in_precision(model: "Model", dtype: str, given: Models, folder: Path) -> "Model":
    if dtype != INT8:
        return model
    calibration: Any = given.calibration
    if not (calibration or given.pretrained or isinstance(model.source, Path)):
        # Random weights have no typical inputs but random ones.
        calibration = [model.inputs, shuffled(model.inputs, given.seed)]
    return model.quantised(calibration, folder, given.max_loss)


def compiler(plan_of: Callable[[Network], Plan], records: RecordSet) -> Callable[[Network], Program]:
    """For the parts of a model that its check compiles. It is no fault if none of the records apply to one."""
    return lambda part: build(plan := plan_of(part), replace(records, asked_for=False).schedules(plan))


def dtype_of(model: "Model", dtype: str) -> str:
    """For tables. A file that comes quantised computes in int8."""
    return INT8 if model.is_quantised and dtype == "float32" else dtype


def peer_dtype(model: "Model") -> str:
    return dtype_of(model, "float32")


class Study(Generic[Parameters]):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Parameters = run.parameters

    @functools.cached_property
    def scratch(self) -> Path:
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        return Path(self._scratch.name)


class ModelStudy(Study[ModelParameters], ABC):
    @functools.cached_property
    def spec(self) -> DeviceSpec:
        given = self.parameters
        backend_for(target := resolve_target(given.target, given.threads))
        spec = find_device_spec(target, given, bool(given.threads), self.run.progress)
        self.run.note(target=spec.target, threads=spec.threads)
        return spec

    @functools.cached_property
    def target(self) -> tvm.target.Target:
        return parse_target(self.spec.target)

    @property
    def threads(self) -> int:
        return self.spec.threads

    @property
    def device_name(self) -> str:
        return name_of(self.spec)

    @property
    @abstractmethod
    def records(self) -> RecordSet: ...

    @functools.cached_property
    def model(self) -> "Model":
        _ = self.spec, self.records  # a fault in either should show before the slow import
        self.run.progress(f"Importing {self.parameters.model} for {self.device_name}")
        require_precision((given := self.parameters).dtype, self.target)
        model = in_precision(import_model(given.model, given), given.dtype, given, self.scratch / INT8)
        self._require_same_model(model)
        return model

    @property
    def dtype(self) -> str:
        return dtype_of(self.model, self.parameters.dtype)

    @property
    def example(self) -> Example:
        return self.model.example(self.parameters.dtype)

    @functools.cached_property
    def limits(self) -> Limits:
        return measure_limits(self.spec, self.model.is_quantised)

    def _require_same_model(self, model: "Model") -> None:
        """Weights from a hub can change too, and older run folders hold no digest of a model's file."""
        if not (path := self.run.folder / "library" / EXAMPLE).exists():
            return
        try:
            earlier = Example.load(path)
        except (EOFError, ValueError, KeyError, zipfile.BadZipFile):  # the library is damaged, and will be rebuilt
            return
        if coarse_error(model.reference.run(earlier.inputs), earlier.expected) > OTHER_WEIGHTS:
            raise InputError(
                f"out: {self.parameters.model} has changed since the run in {self.run.folder}; "
                "use a new folder, and pass this one as `records`"
            )
