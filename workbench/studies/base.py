"""Turns a run's parameters into a source, compiler settings and a device. Each is made when it is first used."""

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import tvm

from workbench.common.errors import InputError, RunError
from workbench.common.migrations import coarse_error
from workbench.compiler.backends.base import backend_for
from workbench.compiler.planning import require_precision
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.opencl.drivers import device_facts
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.reports.parameters.declarations import Common, Models, OneModel, Precision, Pretuned
from workbench.reports.session.run import Run
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE
from workbench.runtime.targets import parse_target
from workbench.studies.results import dtype_of

if TYPE_CHECKING:  # these import PyTorch's compiler, which takes seconds and which studies of kernels never need
    from workbench.frontend.compiling import Settings
    from workbench.frontend.models.sources import Source

OTHER_WEIGHTS = 0.02  # a smaller change in the output could be a quantised model's rounding
Parameters = TypeVar("Parameters", bound=Common)
ModelParameters = TypeVar("ModelParameters", bound=OneModel)
Value = TypeVar("Value")


def load_source(name: str, given: Models | Precision, dtype: str = "float32") -> "Source":
    """Open a model at the sizes that the parameters give, and quantise it if `dtype` asks for that."""
    from workbench.frontend.models.catalog import load_model
    from workbench.frontend.models.networks import Options
    from workbench.frontend.opening import with_dtype

    options = Options(given.batch, given.input_size, given.sequence_length, bool(given.pretrained))
    shapes = [[int(size) for size in shape.split("x")] for shape in given.input_shapes]
    source = load_model(name, options, shapes, given.seed)
    return with_dtype(source, dtype, given.calibration, given.max_loss, for_study=True, seed=given.seed)


def records_for(target: tvm.target.Target, given: Models) -> RecordSet:
    """Return the tuning records that the parameters name. A search takes all their trials, and the rest the best."""
    if isinstance(given, Pretuned):
        return choose_records(given.records, given.any_target, target if given.pretuned else None)
    return choose_records(given.records, given.any_target, part=ALL_TRIALS)


def is_opencl_on_cpu(spec: DeviceSpec | None) -> bool:
    if spec is None or spec.tracker or parse_target(spec.target).kind.name != "opencl":
        return False
    return device_facts(spec.opencl_device).is_cpu


class SetBy(Generic[Value]):
    """A study's attribute that one of its methods sets. While it is None, reading it says which cell to run."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __get__(self, study: "Study[Any] | None", owner: type) -> Value:
        value = study._outcomes.get(self) if study else self  # `help` reads it from the class
        if value is None:
            raise RunError(f"the results are missing or out of date: run the cell with `{self._method}` first")
        return cast(Value, value)

    def __set__(self, study: "Study[Any]", value: Value | None) -> None:
        study._outcomes[self] = value


class Study(Generic[Parameters]):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Parameters = run.parameters
        self._outcomes: dict[SetBy[Any], Any] = {}

    @functools.cached_property
    def scratch(self) -> Path:
        """A temporary folder that lasts as long as the study."""
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        return Path(self._scratch.name)


class ModelStudy(Study[ModelParameters]):
    """A study of one model on one device."""

    @functools.cached_property
    def spec(self) -> DeviceSpec:
        given = self.parameters
        target = resolve_target(given.target, given.threads)
        backend_for(target)  # raises if nothing can compile for the target
        spec = find_device_spec(target, given, bool(given.threads), self.run.progress)
        self.run.note(target=spec.target, threads=spec.threads)
        return spec

    @functools.cached_property
    def settings(self) -> "Settings":
        target = parse_target(self.spec.target)
        require_precision(self.parameters.dtype, target)
        records = records_for(target, self.parameters)
        from workbench.frontend.compiling import Settings  # last, so that a bad target or file shows at once

        return Settings(target, self.parameters.dtype, records, cache=True)

    @functools.cached_property
    def source(self) -> "Source":
        dtype = self.settings.dtype  # first, so that a bad target or records file shows before the slow import
        self.run.progress(f"Importing {self.parameters.model} for {name_of(self.spec)}")
        source = load_source(self.parameters.model, self.parameters, dtype)
        self._require_same_model(source)
        return source

    @functools.cached_property
    def limits(self) -> Limits:
        return measure_limits(self.spec, dtype_of(self.source, self.parameters.dtype))

    def _require_same_model(self, source: "Source") -> None:
        """Refuse to resume a run whose model now computes something else, as when its weights on a hub change."""
        try:
            earlier = Example.load(self.run.folder / "library" / EXAMPLE)
        except (FileNotFoundError, ValueError):  # it is yet to be built
            return
        if coarse_error(source.run(earlier.inputs), earlier.expected) > OTHER_WEIGHTS:
            raise InputError(
                f"out: {self.parameters.model} has changed since the run in {self.run.folder}; "
                "use a new folder, and pass this one as `records`"
            )
