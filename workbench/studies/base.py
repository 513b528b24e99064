"""Turns a run's parameters into a source, compiler settings and a device. Each is made when it is first used."""

import functools
import tempfile
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import tvm

from workbench.common.errors import InputError
from workbench.common.precisions import INT8
from workbench.compiler.backends.base import backend_for
from workbench.compiler.planning import require_precision
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.reports.parameters.declarations import Common, Models, NetworkBenchmark, OneModel, VmProfiler
from workbench.reports.session.run import Run
from workbench.runtime.example import Example, coarse_error
from workbench.runtime.manifest import EXAMPLE
from workbench.runtime.targets import parse_target

if TYPE_CHECKING:  # these import PyTorch, which takes seconds and which the studies of kernels never need
    from workbench.frontend.compiling import Settings
    from workbench.frontend.models.sources import Source

OTHER_WEIGHTS = 0.02  # a smaller change in the output could be a quantised model's rounding
Parameters = TypeVar("Parameters", bound=Common)
ModelParameters = TypeVar("ModelParameters", bound=OneModel)


def load_source(name: str, given: Models, dtype: str = "float32") -> "Source":
    """Open a model at the sizes that the parameters give, and quantise it if `dtype` is int8."""
    from workbench.frontend.models.networks import Options
    from workbench.frontend.opening import open_source

    options = Options(given.batch, given.input_size, given.sequence_length, given.pretrained)
    shapes = [[int(size) for size in shape.split("x")] for shape in given.input_shapes]
    shared = given.model_dump(include={"seed", "calibration", "max_loss"})
    return open_source(name, options=options, input_shapes=shapes, dtype=dtype, for_study=True, **shared)


def records_for(target: tvm.target.Target, given: NetworkBenchmark | VmProfiler) -> RecordSet:
    """Return the tuning records that the parameters name, or else the shipped ones for this target."""
    return choose_records(given.records, given.any_target, target if given.pretuned else None)


def dtype_of(source: "Source", dtype: str = "float32") -> str:
    """Return the dtype that a table shows. A file that is already quantised computes in int8."""
    return INT8 if source.is_quantised and dtype == "float32" else dtype


class Study(Generic[Parameters]):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Parameters = run.parameters

    @functools.cached_property
    def scratch(self) -> Path:
        """A temporary folder that lasts as long as the study."""
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        return Path(self._scratch.name)


class ModelStudy(Study[ModelParameters], ABC):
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
    def records(self) -> RecordSet:
        """The tuning records that the study starts from."""

    @functools.cached_property
    def settings(self) -> "Settings":
        require_precision(self.parameters.dtype, self.target)  # a bad target should not wait for the import below
        from workbench.frontend.compiling import Settings

        return Settings(self.target, self.parameters.dtype, self.records, cache=True)

    @functools.cached_property
    def source(self) -> "Source":
        dtype = self.settings.dtype  # first, so that a bad target or records file shows before the slow import
        self.run.progress(f"Importing {self.parameters.model} for {self.device_name}")
        source = load_source(self.parameters.model, self.parameters, dtype)
        self._require_same_model(source)
        return source

    @property
    def dtype(self) -> str:
        return dtype_of(self.source, self.parameters.dtype)

    @functools.cached_property
    def limits(self) -> Limits:
        return measure_limits(self.spec, self.source.is_quantised)

    def _require_same_model(self, source: "Source") -> None:
        """Refuse to resume a run whose model now computes something else, as when its weights on a hub change."""
        try:
            earlier = Example.load(self.run.folder / "library" / EXAMPLE)
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):  # it is yet to be built
            return
        if coarse_error(source.run(earlier.inputs), earlier.expected) > OTHER_WEIGHTS:
            raise InputError(
                f"out: {self.parameters.model} has changed since the run in {self.run.folder}; "
                "use a new folder, and pass this one as `records`"
            )
