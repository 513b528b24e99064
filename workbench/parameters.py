"""The one declaration of every notebook parameter: its type, range, default and meaning."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from workbench.errors import InputError


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("must not name anything twice")
    return values


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _text(value: Any) -> Any:
    if isinstance(value, int | float):
        # By now `007` has become 7, and there is no telling what was typed.
        raise ValueError("must be text: put it in quotes, or give it to papermill with -r")
    return value


def _or_nothing(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("", "~", "null", "none") else value


def _shape(value: Any) -> Any:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", str(value)):
        raise ValueError("must be sizes such as 1x3x224x224")
    return str(value)


_Number = BeforeValidator(_not_a_switch)
_Optional = BeforeValidator(_or_nothing)
_List = BeforeValidator(_as_list)
Count = Annotated[int, _Number, Field(ge=1)]
Whole = Annotated[int, _Number, Field(ge=0)]
Amount = Annotated[float, _Number, Field(ge=0, allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_text)]
Dtype = Literal["float32", "float16", "float16_acc32"]
Peer = Literal["pytorch", "onnxruntime", "openvino", "torch_compile", "stock_tvm"]
Variant = Literal["unbound", "untuned", "float32", "float16", "float16_acc32", "one_thread", "onnxruntime"]


class Declarations(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class BayesianOptions(Declarations):
    acquisition: Literal["ucb", "poi", "ei"] = Field("ucb", description="How `bayesian` scores a candidate")
    kappa: Amount = Field(2.0, description="Exploration for `ucb`, in standard deviations")
    xi: Amount = Field(0.01, description="Exploration for `poi` and `ei`, as a share of the best score")
    log_limit: Annotated[Count, Field(ge=2, le=5000)] = Field(
        250, description="Most observations kept; past it the optimiser starts empty"
    )
    lru: bool = Field(False, description="At the limit, drop the least recently used observation instead")
    heap: bool = Field(False, description="Measure the best of all that was scored, not each climb's best")
    sdr: bool = Field(False, description="Sequential domain reduction: narrow the search around the best point")
    learn_from_failures: bool = Field(True, description="Tell the optimiser about failed candidates")


class Common(Declarations):
    model: Annotated[Text, Field(min_length=1)] = Field(
        "resnet50", description="A network, an operator, or a .pt2 or .onnx file"
    )
    pretrained: bool = Field(False, description="Take weights from the Hugging Face hub, not random ones")
    batch: Annotated[Count, Field(le=1024)] = Field(1, description="Batch size of a named model")
    input_size: Annotated[Annotated[Count, Field(le=4096)] | None, _Optional] = Field(
        None, description="Image side, if not the network's own"
    )
    sequence_length: Annotated[Count, Field(le=32768)] = Field(128, description="Tokens for a language model")
    input_shapes: Annotated[list[Annotated[str, BeforeValidator(_shape)]], _List] = Field(
        [], description="For a file with dynamic dimensions, such as 1x3x224x224"
    )
    target: Text | dict[str, Any] = Field("host", description="`host`, a TVM tag, or a TVM target as a dict or JSON")
    dtype: Dtype = Field("float32", description="`float16` also sums in float16, `float16_acc32` in float32")
    threads: Annotated[Annotated[Count, Field(le=1024)] | None, _Optional] = Field(
        None, description="Threads for every runtime; all cores if empty"
    )
    records: Annotated[Text | None, _Optional] = Field(
        None, description="An earlier run folder, or a MetaSchedule database"
    )
    any_target: bool = Field(False, description="Also use records that were measured on another target")
    rounds: Annotated[Count, Field(ge=3, le=10_000)] = Field(15, description="Interleaved rounds of timing")
    seed: Annotated[Whole, Field(lt=2**32)] = Field(0, description="Seeds weights, inputs and searches")
    tag: Text = Field("", description="A label for the run")
    out: Annotated[Text | None, _Optional] = Field(
        None, description="The run folder; a new one under outputs/ if empty"
    )


class Tuning(BayesianOptions, Common):
    trials: Annotated[Whole, Field(le=1_000_000)] = Field(
        96, description="Measured candidates for each strategy and repeat; 0 only builds"
    )
    minutes: Annotated[Annotated[Amount, Field(gt=0)] | None, _Optional] = Field(
        None, description="Also stop each search after this long"
    )
    strategies: Annotated[list[Literal["evolutionary", "bayesian", "random"]], _List, AfterValidator(_distinct)] = (
        Field(["evolutionary"], description="The searches to run and compare")
    )
    repeats: Annotated[Count, Field(le=100)] = Field(
        1, description="Searches for each strategy, each with its own seed"
    )
    space: Literal["workbench", "stock"] = Field(
        "workbench", description="The workbench's hardware-shaped spaces, or TVM's rules"
    )
    start: Literal["default", "random"] = Field(
        "default", description="Whether each task's first trial is its untuned schedule"
    )
    population: Annotated[Count, Field(ge=8, le=8192)] = Field(
        64, description="Population of `evolutionary`; TVM's own default is 512"
    )
    peers: Annotated[list[Peer], _List, AfterValidator(_distinct)] = Field(
        ["pytorch", "onnxruntime"], description="Other runtimes to time"
    )
    flush_cache: bool = Field(False, description="Empty the CPU's caches before each timed call")

    @pydantic.model_validator(mode="after")
    def _stock_is_float32(self) -> "Tuning":
        if self.space == "stock" and self.dtype != "float32":
            raise ValueError("dtype: must be float32 when space is stock")
        return self


class VmProfiler(Common):
    against: Annotated[list[Variant], _List, AfterValidator(_distinct)] = Field(
        ["unbound", "onnxruntime"], description="Variants to compare layer by layer"
    )
    top: Annotated[Count, Field(le=100)] = Field(3, description="How many kernels' code the report shows")


NOTEBOOKS: dict[str, type[Common]] = {"tuning": Tuning, "vm_profiler": VmProfiler}
# These may change when a run is resumed: they leave earlier trials valid.
RESUMABLE = {"trials", "minutes", "rounds", "peers", "out"}

D = TypeVar("D", bound=Declarations)


def validated(declarations: type[D], values: Mapping[str, Any]) -> D:
    """Raises an InputError that names each bad parameter, its rule and the nearest valid name."""
    try:
        return declarations.model_validate(dict(values))
    except pydantic.ValidationError as error:
        problems = {detail["loc"][:1]: _problem(declarations, detail) for detail in reversed(error.errors())}
        raise InputError("; ".join(reversed(problems.values()))) from None


def _problem(declarations: type[Declarations], detail: Mapping[str, Any]) -> str:
    rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not detail["loc"]:
        return rule
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden":
        return f"{name}: unknown parameter; the nearest is {nearest(name, list(declarations.model_fields))!r}"
    problem = f"{name}: {rule}, got {detail['input']!r:.80}"
    if detail["type"] == "literal_error":
        choices = re.findall(r"'(\w+)'", rule)
        problem += f"; the nearest is {nearest(str(detail['input']), choices)!r}"
    return problem


def nearest(name: str, names: list[str]) -> str:
    return difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
