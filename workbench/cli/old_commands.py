"""`workbench benchmark`, `evaluate` and `texture`: they take older scripts' flags, and run our notebooks."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError
from workbench.common.validation import Values
from workbench.reports.runs.record import OUTPUTS

TEXTURE_TESTS = {"conv2d_NCHWc_KCRSk_tx_tune2": "vgg16_3x3", "conv2d_NCHWc_KCRSk_tx_tune": "mobilenetv1_1x1"}
TUNING_TRIALS = 256


def _flag(parser: argparse.ArgumentParser, name: str, *flags: str, **options: Any) -> None:
    """Add a flag that sets the notebook's parameter `name`."""
    parser.add_argument(*flags, dest=f"set_{name}", metavar=name.upper(), default=argparse.SUPPRESS, **options)


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix("set_"): value for name, value in vars(arguments).items() if name.startswith("set_")}


def _tracker_flags(parser: argparse.ArgumentParser) -> None:
    _flag(parser, "rpc_host", "-r", "--rpc_tracker_host")
    _flag(parser, "rpc_port", "-p", "--rpc_tracker_port")
    _flag(parser, "rpc_key", "-k", "--rpc_key")


def add_benchmark_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="The device: rasp3b, rk3399, pixel2, p20pro, mate10pro, 1080ti, titanx...")
    parser.add_argument("--target", help="A target, or with --model a kind such as cuda or opencl")
    parser.add_argument("--network", default="resnet-18,mobilenet,resnet-50,vgg-16")
    _flag(parser, "dtype", "--dtype")
    _flag(parser, "rpc_key", "--rpc-key")
    _flag(parser, "rpc_host", "--host")
    _flag(parser, "rpc_port", "--port")
    _flag(parser, "rounds", "--repeat")


def benchmark(arguments: argparse.Namespace, values: Mapping[str, Any]) -> None:
    from workbench.cli.batch import run_notebook

    device, target = arguments.model, arguments.target
    if (device, target) == ("rk3399", "opencl"):
        target = "mali-t860"
    elif device and target:
        target = f"{target} -model={device}"
    networks = [name.replace("-", "").replace("_v1.", "1_") for name in arguments.network.split(",")]
    defaults = {"model": networks} | ({"target": target or device} if target or device else {})
    run_notebook("network_benchmark", Values(defaults) | values | _given(arguments))


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    _flag(parser, "model", "-m", "--model", required=True)
    _flag(parser, "dtype", "-t", "--type")
    _flag(parser, "target", "-T", "--target", help="`opencl --device=adreno` by default")
    parser.add_argument("-l", "--log", type=Path, help="Records to apply; with --tune, the file to export them to")
    parser.add_argument("--tune", action="store_true", help="Run the tuning notebook first")
    parser.add_argument("--trials", default=TUNING_TRIALS, help="With --tune")
    parser.add_argument("--debug", action="store_true", help="Also time each layer")
    _tracker_flags(parser)


def evaluate(arguments: argparse.Namespace, values: Mapping[str, Any]) -> None:
    from workbench.cli.batch import run_notebook
    from workbench.reports.parameters.declarations import Tuning

    values = Values({"target": "adreno", "runtimes": "workbench"}) | values | _given(arguments)
    records = arguments.log
    if arguments.tune:
        shared = {name: value for name, value in values.items() if name in Tuning.model_fields}
        out = {"out": f"{values['out']}-tuning"} if values.get("out") else {}
        search = {"trials": arguments.trials, "strategies": "bayesian", "peers": []}
        records = run_notebook("tuning", shared | search | out)
        if arguments.log:
            from workbench.compiler.records.record_files import export_records

            export_records([records], arguments.log)
    extra = ({"records": str(records)} if records else {}) | ({"per_layer": True} if arguments.debug else {})
    run_notebook("network_benchmark", values | extra)


def add_texture_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--test", default="conv2d_NCHWc_KCRSk_tx_tune2", help="The original's name, or a layer")
    parser.add_argument("-m", "--memory", choices=["global", "texture"], default="texture")
    parser.add_argument("-s", "--shared", action="store_true", help="Stage textures through shared memory")
    _flag(parser, "records", "-l", "--log", help="An AutoTVM log, whose best configuration is replayed")
    parser.add_argument("-T", "--tune", action="store_true")
    parser.add_argument("--trials", default=TUNING_TRIALS, help="With --tune")
    _tracker_flags(parser)


def texture(arguments: argparse.Namespace, values: Mapping[str, Any]) -> None:
    from workbench.cli.batch import run_notebook

    hierarchy = {"global": "shared_local", "texture": "texture_shared_local" if arguments.shared else "texture_local"}
    given = _given(arguments)
    if arguments.tune and "records" in given and not Path(given["records"]).exists():
        raise InputError(f"--log: there is no {given['records']}; new trials go to the run folder under {OUTPUTS}/")
    flags = {
        "model": TEXTURE_TESTS.get(arguments.test, arguments.test),
        "hierarchies": hierarchy[arguments.memory],
        "trials": arguments.trials if arguments.tune else 0,
    }
    run_notebook("texture_conv2d", Values(flags) | values | given)
