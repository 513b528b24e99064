"""The commands that run one notebook: `run`, and four that take the flags of the tools that they replace."""

import csv
import functools
import io
import re
from argparse import ArgumentParser
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from workbench.cli import batch
from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.validation import Values, validated
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.parameters.notebooks import NOTEBOOKS, parameter_comments
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.reports.runs.record import OUTPUTS, read_record, stored_record

HEADER = "trials,mean,median,max,min,std,cores,duration,kappa,log,min heap,RML,SDR,AcqFunc,Xi"
TEXTURE_TESTS = {"conv2d_NCHWc_KCRSk_tx_tune2": "vgg16_3x3", "conv2d_NCHWc_KCRSk_tx_tune": "mobilenetv1_1x1"}
# These flags set a notebook's parameter as it is, so they are short for `-p NAME VALUE`.
TUNE_FLAGS = {
    "model": "--model",
    "trials": "--numTrials",
    "strategies": "--strategy",
    "acquisition": "--acqFunc",
    "kappa": "--kappa",
    "xi": "--xi",
    "log_limit": "--logLimit --LogLimit",
    "tag": "--tag",
    "repeats": "--repeats",
    "threads": "--cores",
    "lru": "--LRU",
    "heap": "--Heap",
    "sdr": "--SDR",
    "flush_cache": "--flushCache",
}
BENCHMARK_FLAGS = {"dtype": "--dtype", "rpc_key": "--rpc-key", "rpc_host": "--host", "rpc_port": "--port"}
EVALUATE_FLAGS = {"model": "-m --model", "dtype": "-t --type", "target": "-T --target", "per_layer": "--debug"}
TRACKER_FLAGS = {"rpc_host": "-r --rpc_tracker_host", "rpc_port": "-p --rpc_tracker_port", "rpc_key": "-k --rpc_key"}


def add_commands(add: Callable[..., ArgumentParser]) -> None:
    """Add the five commands. Each is called with the parameters that were given, and with its other flags by name."""

    def runner(command: Callable[..., Any], summary: str, notebook: str, flags: dict[str, str]) -> ArgumentParser:
        parser = add(command.__name__, functools.partial(_with_values, command), summary)
        parser.add_argument("-f", dest="files", metavar="FILE", action="append", help="YAML or JSON parameters")
        pair = "--set" if TRACKER_FLAGS.items() <= flags.items() else "-p"  # there, -p is the tracker's port
        parser.add_argument(
            pair, dest="pairs", nargs=2, metavar=("NAME", "VALUE"), action="append", help="Overrides -f"
        )
        parser.add_argument("--out", metavar="DIR", help="The run folder; the same folder again resumes")
        for name, spellings in flags.items():
            is_switch = NOTEBOOKS[notebook].model_fields[name].annotation is bool
            kind: Any = {"action": "store_const", "const": True} if is_switch else {"metavar": name.upper()}
            meaning = ChainMap(*parameter_comments(notebook).values())[name]
            parser.add_argument(*spellings.split(), dest=f"set_{name}", help=meaning.replace("%", "%%"), **kind)
        return parser

    parser = runner(run, "Run one notebook into a run folder", "", {})
    parser.add_argument("notebook", help=f"One of {', '.join(NOTEBOOKS)}, or the path of a notebook")

    summary = "Tuning, with the flags of TVM-Benchmarking; --numTrials=64,256 makes a run for each budget"
    parser = runner(tune, summary, "tuning", TUNE_FLAGS)
    parser.add_argument("--buildOnly", dest="build_only", action="store_true", help="Build and time without tuning")
    parser.add_argument("--table-dir", type=Path, default=OUTPUTS, help="Where {strategy}_{model}.csv is kept")

    summary = "Networks, with the flags of TVM's apps/benchmark"
    parser = runner(benchmark, summary, "network_benchmark", BENCHMARK_FLAGS | {"rounds": "--repeat"})
    parser.add_argument("--model", dest="device", help="rasp3b, rk3399, pixel2, p20pro, mate10pro, 1080ti, titanx...")
    parser.add_argument("--target", help="A target, or with --model a kind such as cuda or opencl")
    parser.add_argument("--network", default="resnet-18,mobilenet,resnet-50,vgg-16")

    summary = "Networks, with the flags of evaluate.py; the target is adreno by default"
    parser = runner(evaluate, summary, "network_benchmark", EVALUATE_FLAGS | TRACKER_FLAGS)
    parser.add_argument("-l", "--log", type=Path, help="Records to apply; with --tune, the file to export them to")
    parser.add_argument("--tune", action="store_true", help="Run the tuning notebook first")
    parser.add_argument("--trials", default=256, help="With --tune")

    summary = "Textures, with the flags of texture.py"
    parser = runner(texture, summary, "texture_conv2d", {"records": "-l --log"} | TRACKER_FLAGS)
    parser.add_argument("-t", "--test", default="conv2d_NCHWc_KCRSk_tx_tune2", help="The original's name, or a layer")
    parser.add_argument("-m", "--memory", choices=["global", "texture"], default="texture")
    parser.add_argument("-s", "--shared", action="store_true", help="Stage textures through shared memory")
    parser.add_argument("-T", "--tune", action="store_true")
    parser.add_argument("--trials", default=256, help="With --tune")


def _with_values(command: Callable[..., None], files: Any, pairs: Any, out: str | None, **flags: Any) -> None:
    """Call a command with its parameters. A flag overrides a pair, and a pair overrides a file."""
    values = functools.reduce(Values.__or__, (read_parameters(Path(file)) for file in files or []), Values({}))
    values = values | dict(pairs or []) | ({"out": out} if out else {})
    given = {name.removeprefix("set_"): flags.pop(name) for name in list(flags) if name.startswith("set_")}
    command(values | {name: value for name, value in given.items() if value is not None}, **flags)


def run(values: Values, notebook: str) -> None:
    batch.run_notebook(notebook, values)


def benchmark(values: Values, device: str | None, target: str | None, network: str) -> None:
    if (device, target) == ("rk3399", "opencl"):
        target = "mali-t860"
    elif device and target:
        target = f"{target} -model={device}"
    networks = [name.replace("-", "").replace("_v1.", "1_") for name in network.split(",")]
    defaults = {"model": networks} | ({"target": target or device} if target or device else {})
    batch.run_notebook("network_benchmark", Values(defaults) | values)


def evaluate(values: Values, log: Path | None, tune: bool, trials: str) -> None:
    if "model" not in values:
        raise InputError("name a network with -m or --model")
    values, records = Values({"target": "adreno", "runtimes": "workbench"}) | values, log
    if tune:
        shared = {name: value for name, value in values.items() if name in Tuning.model_fields}
        out = {"out": f"{values['out']}-tuning"} if values.get("out") else {}
        records = batch.run_notebook("tuning", shared | {"trials": trials, "strategies": "bayesian", "peers": []} | out)
        if log:
            from workbench.compiler.records.record_files import export_records

            export_records([records], log)
    batch.run_notebook("network_benchmark", values | ({"records": str(records)} if records else {}))


def texture(values: Values, test: str, memory: str, shared: bool, tune: bool, trials: str) -> None:
    if tune and (log := values.get("records")) and not Path(log).exists():
        raise InputError(f"--log: there is no {log}; new trials go to the run folder under {OUTPUTS}/")
    hierarchy = {"global": "shared_local", "texture": "texture_shared_local" if shared else "texture_local"}[memory]
    defaults = {"model": TEXTURE_TESTS.get(test, test), "hierarchies": hierarchy, "trials": trials if tune else 0}
    batch.run_notebook("texture_conv2d", Values(defaults) | values)


def tune(values: Values, build_only: bool, table_dir: Path) -> None:
    """Run the tuning notebook for each budget, and add its searches to TVM-Benchmarking's table."""
    values = Values({"kappa": 0.1, "xi": 0.1, "acquisition": "ucb"}) | values  # that tool's defaults
    given = 0 if build_only else values.get("trials", Tuning().trials)
    budgets = given if isinstance(given, list) else str(given).split(",")
    runs = [validated(Tuning, values | {"trials": budget}) for budget in budgets]
    if len({run.trials for run in runs}) < len(runs):
        raise InputError(f"trials: must not name a budget twice, got {given!r}")
    for run in runs:
        out = Path(run.out, f"trials-{run.trials}") if run.out and len(runs) > 1 else run.out
        earlier = stored_record(Path(out)) if out else None
        folder = batch.run_notebook("tuning", run.model_dump(exclude_unset=True) | {"out": out and str(out)})
        if not (earlier and earlier.status == "complete" and earlier.parameters["trials"] == run.trials):
            _append_rows(folder, run, table_dir)


def _append_rows(folder: Path, run: Tuning, table_dir: Path) -> None:
    with (folder / "searches.csv").open(newline="") as file:
        searches = [search for search in csv.DictReader(file) if search["median_ms"]]
    model = re.sub(r"[^\w.-]+", "_", Path(run.model).name)
    options = [run.kappa, run.log_limit, run.heap, run.lru, run.sdr, run.acquisition, run.xi]
    for search in searches:
        times = [search[f"{statistic}_ms"] for statistic in ("mean", "median", "max", "min", "std")]
        row = [search["trials"], *times, read_record(folder).threads, float(search["elapsed_s"]) / 60, *options]
        append_row(table_dir / f"{search['strategy']}_{model}.csv", row)


def append_row(path: Path, row: list[Any]) -> None:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        earlier = path.read_bytes().rstrip(b"\r\n") if path.exists() else b""
        write_atomically(path, (earlier or HEADER.encode()) + b"\n" + line.getvalue().encode())
