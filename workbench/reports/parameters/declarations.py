"""The type, range and default of every notebook parameter. Its meaning is the comment in the notebook's cell."""
# ruff: noqa: RUF012 (pydantic copies a default list for each instance)

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from workbench.common.operator_names import FORMS, require_operator_fits
from workbench.common.precisions import INT8, MIXABLE, QUANTISED, CpuDtype, Dtype, GpuDtype
from workbench.common.validation import (
    Amount,
    AsList,
    Count,
    Declarations,
    Maybe,
    Name,
    Number,
    OneOrMore,
    Several,
    Shape,
    Target,
    Targets,
    Text,
    Whole,
)
from workbench.lab.devices.options import Devices
from workbench.lab.search.options import SearchOptions, StrategyName

MAX_CELLS = 10_000  # in any grid
PATHS = ("model", "records", "calibration", "text", "history", "runs", "baseline", "logs")  # may name files to read
# These may change when a run is resumed, because they leave earlier trials valid.
RESUMABLE = {"trials", "minutes", "rounds", "checkpoints", "peers", "max_loss", "out"}
RESUMABLE |= {"rpc_host", "rpc_port", "rpc_timeout"}

Peer = Literal["pytorch", "onnxruntime", "openvino", "torch_compile", "stock_tvm"]
Runtime = Literal["workbench", "workbench_backend", "workbench_c", Peer]  # type: ignore[valid-type]
Variant = Literal["unbound", "untuned", "one_thread", "onnxruntime", "bfloat16", GpuDtype]  # type: ignore[valid-type]
Hierarchy = Literal["shared_local", "texture_shared_local", "texture_local"]
Tokens = Annotated[Count, Field(le=32768)]
Rounds = Annotated[Count, Field(ge=3, le=10_000)]
Threads = Maybe[Annotated[Count, Field(le=1024)]]
Batch = Annotated[Count, Field(le=1024)]
InputSize = Maybe[Annotated[Count, Field(le=4096)]]
Seed = Annotated[Whole, Field(lt=2**32)]
Trials = Annotated[Whole, Field(le=1_000_000)]


def listed(value: Any) -> list[Any]:
    """Return a parameter's values, whether it takes one or several."""
    return value if isinstance(value, list) else [value] if value else []


def _full_path(name: str, is_output: bool = False) -> str:
    """Look for a path here and then in the project's folder, because JupyterLab starts a kernel in notebooks/."""
    project = Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()
    here, in_project = ((folder / Path(name).expanduser()).resolve() for folder in (Path.cwd(), project))
    is_path = is_output or Path(name).suffix or "/" in name  # a bare word is a network's name, unless it is a run
    for path in (here, in_project):
        if (path if is_path else path / "run.json").exists():
            return str(path)
    return str(here if name.startswith("..") else in_project) if is_output else name


class Common(Declarations):
    tag: Text = ""
    out: Maybe[Text] = None

    def axes(self) -> list[list[Any]]:
        """Return the lists whose product the notebook runs."""
        return []

    def with_full_paths(self) -> Self:
        """Return a copy whose paths mean the same from any folder."""
        changes: dict[str, Any] = {"out": _full_path(self.out, is_output=True)} if self.out else {}
        for name in PATHS:
            if value := getattr(self, name, None):
                changes[name] = list(map(_full_path, value)) if isinstance(value, list) else _full_path(value)
        return self.model_copy(update=changes)

    @pydantic.model_validator(mode="after")
    def _grid_is_bounded(self) -> Self:
        if (cells := math.prod(map(len, self.axes()))) > MAX_CELLS:
            raise ValueError(f"the lists make a grid of {cells:,} cells; the limit is {MAX_CELLS:,}")
        return self


class Measuring(Common, Devices):
    rounds: Rounds = 15
    seed: Seed = 0


class Models(Measuring):
    pretrained: bool = False
    batch: Batch = 1
    input_size: InputSize = None
    sequence_length: Tokens = 128
    input_shapes: Annotated[list[Shape], AsList] = []
    threads: Threads = None
    records: Maybe[Text] = None
    any_target: bool = False
    calibration: Maybe[Text] = None
    max_loss: Annotated[float, Number, Field(gt=0)] = 0.25

    @pydantic.model_validator(mode="after")
    def _can_be_compiled(self) -> Self:
        if self.calibration and set(QUANTISED).isdisjoint(listed(getattr(self, "dtype", INT8))):
            raise ValueError("calibration: applies only where dtype is int8, int8_grouped or int4")
        for name in listed(getattr(self, "model", None)):
            if ":" in name and name.partition(":")[0] in FORMS:
                require_operator_fits(name, self.batch)
        return self


class OneModel(Models):
    model: Name = "resnet50"
    target: Target = "host"
    dtype: Dtype = "float32"


class Pretuned(Declarations):
    pretuned: bool = True


class Tuning(SearchOptions, OneModel):
    trials: Trials = 96
    minutes: Maybe[Annotated[Amount, Field(gt=0)]] = None
    strategies: Several[StrategyName] = ["evolutionary"]
    repeats: Annotated[Count, Field(le=100)] = 1
    algorithms: bool = True
    space: Literal["workbench", "stock"] = "workbench"
    start: Literal["default", "random"] = "default"
    shares: Literal["gain", "equal"] = "gain"
    checkpoints: Annotated[Count, Field(le=6)] = 2
    history: Several[Name] = []
    peers: Several[Peer] = ["pytorch", "onnxruntime"]
    flush_cache: bool = False

    @pydantic.model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        if self.space == "stock" and self.dtype != "float32":
            raise ValueError("dtype: must be float32 when space is stock")
        if self.history and "bayesian" not in self.strategies:
            raise ValueError("history: only bayesian learns from it, so add that to the strategies")
        return self


class VmProfiler(Pretuned, OneModel):
    against: Several[Variant] = ["unbound", "onnxruntime"]
    top: Annotated[Count, Field(le=100)] = 3


class Decoding(Common):
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: OneOrMore[Literal["float32", "bfloat16", "int8", "int4"]] = ["float32", "int8", "int4"]
    runtimes: OneOrMore[Literal["workbench", "pytorch", "llama_cpp"]] = ["workbench", "pytorch", "llama_cpp"]
    threads: Threads = None
    sequence_length: Tokens = 128
    contexts: OneOrMore[Tokens] = [1, 128, 512]
    tokens: Annotated[Count, Field(le=4096)] = 32
    text: Maybe[Text] = None
    text_tokens: Annotated[Count, Field(ge=2, le=32768)] = 1024
    rounds: Rounds = 11


class NetworkBenchmark(Pretuned, Models):
    model: OneOrMore[Name] = ["resnet18", "mobilenetv2"]
    target: Targets = ["host"]
    dtype: OneOrMore[Dtype] = ["float32"]
    runtimes: OneOrMore[Runtime] = ["workbench", "onnxruntime", "openvino", "pytorch"]
    without: Several[Name] = []
    sizes: Several[Annotated[Count, Field(le=32768)]] = []
    vary: Literal["batch", "input_size", "sequence_length"] = "batch"
    run_networks: bool = True
    emulate: bool = False
    per_layer: bool = False

    def axes(self) -> list[list[Any]]:
        return [self.model, self.target, self.dtype]

    @pydantic.model_validator(mode="after")
    def _ablation_has_its_baseline(self) -> Self:
        if self.without and "workbench" not in self.runtimes:
            raise ValueError("without: needs workbench among the runtimes")
        return self


class Precision(Common):
    model: Name = "sentence-transformers/all-MiniLM-L6-v2"
    calibration: Maybe[Text] = None
    max_loss: Annotated[float, Number, Field(gt=0)] = 0.01
    metric: Literal["error", "top1"] = "error"
    dtype: OneOrMore[CpuDtype] = list(MIXABLE)
    trials: Annotated[Whole, Field(le=100)] = 8
    peers: Several[Literal["onnxruntime", "openvino", "pytorch"]] = ["onnxruntime", "openvino", "pytorch"]
    threads: Threads = None
    pretrained: Maybe[bool] = None
    batch: Batch = 1
    input_size: InputSize = None
    sequence_length: Tokens = 128
    input_shapes: Annotated[list[Shape], AsList] = []
    rounds: Rounds = 15
    seed: Seed = 0


class TextureConv2d(SearchOptions, Measuring):
    model: OneOrMore[Name] = ["vgg16_3x3", "mobilenetv1_1x1"]
    shrink: Annotated[Count, Field(le=8)] = 1
    hierarchies: OneOrMore[Hierarchy] = ["shared_local", "texture_shared_local", "texture_local"]
    dtype: OneOrMore[GpuDtype] = ["float32"]
    target: Target = "adreno"
    trials: Trials = 0
    strategies: OneOrMore[StrategyName] = ["bayesian"]
    records: Maybe[Text] = None

    def axes(self) -> list[list[Any]]:
        return [self.model, self.hierarchies, self.dtype]


class HvxElementwise(Measuring):
    operators: OneOrMore[Name] = ["add"]
    dtype: OneOrMore[Literal["int8", "uint8", "int16", "int32", "float16", "float32"]] = ["int8"]
    schedules: OneOrMore[Name] = ["default", "vectorised", "unrolled"]
    memory_scopes: OneOrMore[Literal["global", "global.vtcm"]] = ["global"]
    vectors: OneOrMore[Annotated[float, Number, Field(gt=0, le=65536)]] = [1, 16, 64, 512, 2048]
    architectures: OneOrMore[Literal["v68", "v69", "v73", "v75"]] = ["v68"]
    auto_vectorise: OneOrMore[bool] = [False]
    alignments: OneOrMore[Annotated[Literal[64, 128], pydantic.BeforeValidator(int)]] = [64, 128]
    may_alias: OneOrMore[bool] = [False]
    clock_ghz: Annotated[Amount, Field(gt=0)] = 1.0
    target: Maybe[Target] = "host"

    def axes(self) -> list[list[Any]]:
        compiler: list[list[Any]] = [self.architectures, self.auto_vectorise, self.alignments, self.may_alias]
        return [self.operators, self.dtype, self.schedules, self.memory_scopes, self.vectors, *compiler]


class Compare(Common):
    runs: Several[Name] = []
    baseline: Maybe[Text] = None
    logs: Several[Name] = []
    rounds: Rounds = 15
    tolerance: Annotated[Amount, Field(lt=1)] = 0.05
    fail_on_regression: bool = False
