"""The one declaration of every notebook parameter: its type, range, default and meaning."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from workbench.common.operator_names import FORMS, require_operator_fits
from workbench.common.precisions import INT8, Dtype, FloatDtype
from workbench.common.validation import (
    Amount,
    AsList,
    AsTargets,
    Count,
    Declarations,
    Distinct,
    MaybeText,
    Name,
    Number,
    OneOrMore,
    OrEmpty,
    Several,
    Shape,
    Text,
    Whole,
)
from workbench.lab.devices.options import Devices
from workbench.lab.search.options import SearchOptions, StrategyName

MAX_CELLS = 10_000  # in any grid
PATHS = ("model", "records", "calibration", "text", "history", "runs", "logs")  # these may name files to read
# These may change when a run is resumed, because they leave earlier trials valid.
RESUMABLE = {"trials", "minutes", "rounds", "peers", "max_loss", "out", "rpc_host", "rpc_port", "rpc_timeout"}

Peer = Literal["pytorch", "onnxruntime", "openvino", "torch_compile", "stock_tvm"]
Runtime = Literal["workbench", "onnxruntime", "openvino", "pytorch", "torch_compile", "stock_tvm"]
Variant = Literal["unbound", "untuned", "one_thread", "onnxruntime", FloatDtype]  # type: ignore[valid-type]
Hierarchy = Literal["shared_local", "texture_shared_local", "texture_local"]
TargetValue = Text | dict[str, Any]
Tokens = Annotated[Count, Field(le=32768)]
Rounds = Annotated[Count, Field(ge=3, le=10_000)]
Threads = Annotated[Annotated[Count, Field(le=1024)] | None, OrEmpty]
Trials = Annotated[Whole, Field(le=1_000_000)]
TARGET = "`host`, a preset, a TVM tag, an old target string, or a dict"
DTYPE = "`float16` also sums in float16, `float16_acc32` in float32"
MODEL_DTYPE = DTYPE + "; `int8` quantises the model"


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
    tag: Text = Field("", description="A label for the run")
    out: MaybeText = Field(None, description="The run folder; a new one under outputs/ if empty")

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
    def _grid_is_bounded(self) -> "Common":
        if (cells := math.prod(map(len, self.axes()))) > MAX_CELLS:
            raise ValueError(f"the lists make a grid of {cells:,} cells; the limit is {MAX_CELLS:,}")
        return self


class Measuring(Common, Devices):
    rounds: Rounds = Field(15, description="Interleaved rounds of timing")
    seed: Annotated[Whole, Field(lt=2**32)] = Field(0, description="Seeds weights, inputs and searches")


class Models(Measuring):
    pretrained: bool = Field(False, description="Take weights from the Hugging Face hub, not random ones")
    batch: Annotated[Count, Field(le=1024)] = Field(1, description="Batch size of a named model")
    input_size: Annotated[Annotated[Count, Field(le=4096)] | None, OrEmpty] = Field(
        None, description="Image side, if not the network's own"
    )
    sequence_length: Tokens = Field(128, description="Tokens for a language model")
    input_shapes: Annotated[list[Shape], AsList] = Field(
        [], description="For a file with dynamic dimensions, such as 1x3x224x224"
    )
    threads: Threads = Field(None, description="Threads for every runtime; all cores if empty")
    records: MaybeText = Field(None, description="A run folder, a database, an exported file or a shipped file's name")
    any_target: bool = Field(False, description="Also use records that were measured on another target")
    calibration: MaybeText = Field(None, description="For int8: a .npy or .npz file of typical inputs")
    max_loss: Annotated[float, Number, Field(gt=0)] = Field(
        0.25, description="For int8: the largest loss that quantising may cause"
    )

    @pydantic.model_validator(mode="after")
    def _calibration_is_used(self) -> "Models":
        if self.calibration and INT8 not in getattr(self, "dtype", INT8):
            raise ValueError("calibration: applies only where dtype is int8")
        return self

    @pydantic.model_validator(mode="after")
    def _operators_fit(self) -> "Models":
        names = getattr(self, "model", [])
        for name in [names] if isinstance(names, str) else names:
            if ":" in name and name.partition(":")[0] in FORMS:
                require_operator_fits(name, self.batch)
        return self


class OneModel(Models):
    model: Name = Field("resnet50", description="A network, an operator, or a .pt2 or .onnx file")
    target: TargetValue = Field("host", description=TARGET)
    dtype: Dtype = Field("float32", description=MODEL_DTYPE)


class Pretuned(Declarations):
    pretuned: bool = Field(True, description="Without `records`, apply the shipped ones for this CPU")


class Tuning(SearchOptions, OneModel):
    model: Name = Field("resnet50", description="A network, an operator, a .pt2 or .onnx file, or a log to replay")
    trials: Trials = Field(96, description="Measured candidates for each strategy and repeat; 0 only builds")
    minutes: Annotated[Annotated[Amount, Field(gt=0)] | None, OrEmpty] = Field(
        None, description="Also stop each search after this long"
    )
    strategies: Several[StrategyName] = Field(["evolutionary"], description="The searches to run and compare")
    repeats: Annotated[Count, Field(le=100)] = Field(
        1, description="Searches for each strategy, each with its own seed"
    )
    algorithms: bool = Field(True, description="First measure other algorithms for the layers, inside the model")
    space: Literal["workbench", "stock"] = Field(
        "workbench", description="The workbench's hardware-shaped spaces, or TVM's rules"
    )
    start: Literal["default", "random"] = Field(
        "default", description="Whether each task's first trial is its untuned schedule"
    )
    history: Several[Name] = Field([], description="Runs of other shapes or targets, or logs, that inform `bayesian`")
    peers: Several[Peer] = Field(["pytorch", "onnxruntime"], description="Other runtimes to time")
    flush_cache: bool = Field(False, description="Empty the CPU's caches before each timed call")

    @pydantic.model_validator(mode="after")
    def _stock_is_float32(self) -> "Tuning":
        if self.space == "stock" and self.dtype != "float32":
            raise ValueError("dtype: must be float32 when space is stock")
        return self

    @pydantic.model_validator(mode="after")
    def _history_has_a_reader(self) -> "Tuning":
        if self.history and "bayesian" not in self.strategies:
            raise ValueError("history: only bayesian learns from it, so add that to the strategies")
        return self


class VmProfiler(Pretuned, OneModel):
    against: Several[Variant] = Field(["unbound", "onnxruntime"], description="Variants to compare layer by layer")
    top: Annotated[Count, Field(le=100)] = Field(3, description="How many kernels' code the report shows")


class Decoding(Common):
    model: Name = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct", description="A causal model's name or folder, or `miniature`"
    )
    dtype: OneOrMore[Literal["float32", "int8"]] = Field(["float32", "int8"], description="The weights' precisions")
    runtimes: OneOrMore[Literal["workbench", "pytorch", "llama_cpp"]] = Field(
        ["workbench", "pytorch", "llama_cpp"], description="What to time, where each is installed"
    )
    threads: Threads = Field(None, description="Threads for every runtime; all cores if empty")
    sequence_length: Tokens = Field(128, description="Tokens in the prompt that is timed")
    contexts: OneOrMore[Tokens] = Field([1, 128, 512], description="Generation is timed after this many tokens")
    tokens: Annotated[Count, Field(le=4096)] = Field(32, description="Tokens generated in each turn")
    text: MaybeText = Field(None, description="A text file for perplexity; Python's language reference if empty")
    text_tokens: Annotated[Count, Field(ge=2, le=32768)] = Field(1024, description="How much of that text is used")
    rounds: Rounds = Field(11, description="Interleaved rounds of timing")


class NetworkBenchmark(Pretuned, Models):
    model: OneOrMore[Name] = Field(["resnet18", "mobilenetv2"], description="Networks, operators or files")
    target: Annotated[list[TargetValue], AsTargets, Distinct, Field(min_length=1)] = Field(["host"], description=TARGET)
    dtype: OneOrMore[Dtype] = Field(["float32"], description=MODEL_DTYPE)
    runtimes: OneOrMore[Runtime] = Field(
        ["workbench", "onnxruntime", "openvino", "pytorch"], description="What to time, where each can run"
    )
    without: Several[Name] = Field(
        [], description="Compiler passes to switch off one at a time, to see what each is worth"
    )
    sizes: Several[Annotated[Count, Field(le=32768)]] = Field(
        [], description="Also compile each network once for all these sizes, and time it at each"
    )
    vary: Literal["batch", "input_size", "sequence_length"] = Field("batch", description="What `sizes` sets")
    run_networks: bool = Field(True, description="If off, only build and export, even where there is a device")
    emulate: bool = Field(False, description="Check 64-bit ARM Linux builds under QEMU")
    per_layer: bool = Field(False, description="Also time each layer")

    def axes(self) -> list[list[Any]]:
        return [self.model, self.target, self.dtype]

    @pydantic.model_validator(mode="after")
    def _ablation_has_its_baseline(self) -> "NetworkBenchmark":
        if self.without and "workbench" not in self.runtimes:
            raise ValueError("without: needs workbench among the runtimes")
        return self


class TextureConv2d(SearchOptions, Measuring):
    model: OneOrMore[Name] = Field(
        ["vgg16_3x3", "mobilenetv1_1x1"], description="These two layers, or conv2d: and depthwise: operators"
    )
    shrink: Annotated[Count, Field(le=8)] = Field(1, description="Divide the named layers' sides and channels by this")
    hierarchies: OneOrMore[Hierarchy] = Field(
        ["shared_local", "texture_shared_local", "texture_local"], description="The paths from memory to registers"
    )
    dtype: OneOrMore[FloatDtype] = Field(["float32"], description=DTYPE)
    target: TargetValue = Field("adreno", description="An OpenCL target. Its host matters only over RPC")
    trials: Trials = Field(0, description="Measured candidates for each strategy, shared evenly among the kernels")
    strategies: OneOrMore[StrategyName] = Field(["bayesian"], description="The searches to run")
    records: MaybeText = Field(None, description="An AutoTVM log or a folder of them, to replay; or an earlier run")

    def axes(self) -> list[list[Any]]:
        return [self.model, self.hierarchies, self.dtype]


class HvxElementwise(Measuring):
    operators: OneOrMore[Name] = Field(["add"], description="Names from the notebook's table of operators")
    dtype: OneOrMore[Literal["int8", "uint8", "int16", "int32", "float16", "float32"]] = Field(
        ["int8"], description="The elements' type"
    )
    schedules: OneOrMore[Name] = Field(
        ["default", "vectorised", "unrolled"], description="Names from the notebook's table of schedules"
    )
    memory_scopes: OneOrMore[Literal["global", "global.vtcm"]] = Field(["global"], description="Where the tensors are")
    vectors: OneOrMore[Annotated[float, Number, Field(gt=0, le=65536)]] = Field(
        [1, 16, 64, 512, 2048], description="Tensor lengths in 128-byte vectors; 16.5 leaves a tail"
    )
    architectures: OneOrMore[Literal["v68", "v69", "v73", "v75"]] = Field(["v68"], description="Hexagon versions")
    auto_vectorise: OneOrMore[bool] = Field([False], description="Whether LLVM may vectorise loops by itself")
    alignments: OneOrMore[Annotated[Literal[64, 128], pydantic.BeforeValidator(int)]] = Field(
        [64, 128], description="The bytes of alignment that the compiler may assume; TVM's default is 64"
    )
    may_alias: OneOrMore[bool] = Field([False], description="Whether the compiler must allow for overlapping tensors")
    clock_ghz: Annotated[Amount, Field(gt=0)] = Field(1.0, description="The clock behind modelled times")
    target: Annotated[TargetValue | None, OrEmpty] = Field(
        "host", description="The CPU that also times the schedules; `hexagon` for a Hexagon RPC server; none if empty"
    )

    def axes(self) -> list[list[Any]]:
        compiler: list[list[Any]] = [self.architectures, self.auto_vectorise, self.alignments, self.may_alias]
        return [self.operators, self.dtype, self.schedules, self.memory_scopes, self.vectors, *compiler]


class Compare(Common):
    runs: Several[Name] = Field(
        [], description="Run folders, or folders of them; all under outputs/ if there are no logs"
    )
    logs: Several[Name] = Field([], description="Tuning logs and tables, as for `workbench.read_log`")
    tolerance: Annotated[Amount, Field(lt=1)] = Field(
        0.05, description="The least change in time that counts, as a share"
    )
    fail_on_regression: bool = Field(False, description="Exit with 1 if anything is slower than its baseline")
