"""The `workbench` command. Heavy imports wait until a command needs them."""

import argparse
import contextlib
import functools
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench.cli import batch, old_commands, sweeps, tune_command
from workbench.common.errors import InputError, RunError
from workbench.common.shipped import lay_out, parameters_path
from workbench.common.validation import Values, validated
from workbench.lab.devices.options import Devices
from workbench.lab.devices.rpc.tracker import Tracker
from workbench.reports.pages.pages import write_index
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.reports.runs.record import OUTPUTS

COMPLETE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
BUNDLE_OPTIONS = ("target", "dtype", "threads", "records", "calibration")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # With nbformat, jsonschema would spend over a second on this optional grammar of IRIs, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.command(arguments) or COMPLETE
    except KeyboardInterrupt:
        print("workbench: interrupted; the same --out folder resumes the run", file=sys.stderr)
        return INTERRUPTED
    except (InputError, RunError, OSError) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Tune, profile and benchmark with Apache TVM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    def add_runner(name: str, command: Any, add_flags: Any, summary: str, pair: str = "-p") -> None:
        subparser = add(name, functools.partial(_with_values, command), summary)
        add_flags(subparser)
        several: dict[str, Any] = {"action": "append", "default": []}
        subparser.add_argument("-f", dest="files", type=Path, metavar="FILE", help="YAML or JSON parameters", **several)
        subparser.add_argument(pair, dest="pairs", nargs=2, metavar=("NAME", "VALUE"), help="Overrides -f", **several)
        subparser.add_argument("--out", metavar="DIR", help="The run folder; the same folder again resumes")

    def notebook_flag(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("notebook", help=f"One of {', '.join(NOTEBOOKS)}, or the path of a notebook")

    add_runner("run", _run, notebook_flag, "Run one notebook into a run folder")
    sweep = add("sweep", _sweep, "Run every point of a grid, then compare them")
    sweep.add_argument("file", type=Path, help="Parameters with `notebook` and `grid`")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="By default outputs/sweep-NAME, where it also resumes")
    add("report", _report, "Run every notebook with its quick parameters, and write outputs/index.html")
    publish = add("publish", _publish, "Write runs as a static site")
    publish.add_argument("runs", nargs="*", type=Path, default=[OUTPUTS], help="Run folders, or folders of them")
    publish.add_argument("--out", type=Path, metavar="DIR", default=Path("site"), help="By default site/")
    add("init", _init, "Copy the notebooks and parameter files for editing").add_argument("folder", type=Path)
    export = add("export-records", _export_records, "Write the best schedules of runs to one small file")
    export.add_argument("runs", nargs="+", help="Run folders, databases or exported files")
    export.add_argument("--out", type=Path, metavar="FILE", required=True)

    bundle = add("bundle", _bundle, "Pack a program with TVM's runtime and a script that checks and times it")
    bundle.add_argument("source", help="An exported folder; or a model's name or file, to be timed in PyTorch too")
    bundle.add_argument("folder", type=Path, help="A new or empty folder, or an earlier bundle")
    for name in BUNDLE_OPTIONS:
        bundle.add_argument(
            f"--{name}", type=int if name == "threads" else str, help="For a model, as in the notebooks"
        )

    devices = add("devices", _devices, "Show an RPC tracker's queue")
    fleet = add("fleet", _fleet, "Start a tracker and servers on this machine, until Ctrl-C")
    for subparser in (devices, fleet):
        subparser.add_argument("--host", "--rpc-host", default=Devices().rpc_host, help="Loopback by default")
        subparser.add_argument("--port", "--rpc-port", default=Devices().rpc_port)
    fleet.add_argument("--servers", type=int, default=2, choices=range(1, 65), metavar="N")
    fleet.add_argument("--key", default="local")

    old = old_commands
    add_runner("tune", tune_command.tune, tune_command.add_flags, "Tuning, with the flags of TVM-Benchmarking")
    add_runner("benchmark", old.benchmark, old.add_benchmark_flags, "Networks, with the flags of TVM's apps/benchmark")
    # In these two, -p is the tracker's port.
    add_runner("evaluate", old.evaluate, old.add_evaluate_flags, "Networks, with the flags of evaluate.py", "--set")
    add_runner("texture", old.texture, old.add_texture_flags, "Textures, with the flags of texture.py", "--set")

    add("doctor", _doctor, "Say what this machine can do, and how to get the rest")
    emulators = add("get-emulators", _get_emulators, "Fetch QEMU for Hexagon and ARM without root (Debian, Ubuntu)")
    emulators.add_argument("--arm", action="store_true", help="Also TVM's ARM runtime and its system libraries")
    return parser


def _with_values(command: Callable[..., None], arguments: argparse.Namespace) -> None:
    values = functools.reduce(Values.__or__, map(read_parameters, arguments.files), Values({}))
    command(arguments, values | dict(arguments.pairs) | ({"out": arguments.out} if arguments.out else {}))


def _run(arguments: argparse.Namespace, values: Values) -> None:
    batch.run_notebook(arguments.notebook, values)


def _sweep(arguments: argparse.Namespace) -> None:
    if failed := sweeps.sweep(arguments.file, arguments.out):
        raise RunError(f"{len(failed)} point(s) failed: {', '.join(failed)}")


def _report(_: argparse.Namespace) -> int:
    status = COMPLETE
    # The run on one thread gives `compare`, which comes last, something to compare.
    for notebook, name in [("network_benchmark", "one_thread"), *((notebook, "quick") for notebook in NOTEBOOKS)]:
        print(f"== {notebook}, {name}", flush=True)
        try:
            path = parameters_path(notebook, name)
            batch.run_notebook(notebook, read_parameters(path) if path.exists() else {})
        except (InputError, RunError) as error:
            print(f"workbench: {notebook}: {error}", file=sys.stderr)
            status = FAILED
    print(f"Index: {write_index(OUTPUTS)}")
    return status


def _publish(arguments: argparse.Namespace) -> None:
    from workbench.reports.pages.publishing import publish

    print(f"Site: {publish(arguments.runs, arguments.out)}")


def _init(arguments: argparse.Namespace) -> None:
    print(f"Wrote {len(lay_out(arguments.folder))} files under {arguments.folder}; any that were there are unchanged.")


def _export_records(arguments: argparse.Namespace) -> None:
    from workbench.compiler.records.record_files import export_records

    print(f"Wrote {export_records(arguments.runs, arguments.out)} records to {arguments.out}")


def _bundle(arguments: argparse.Namespace) -> None:
    from workbench.cli.bundle import bundle

    options = {name: getattr(arguments, name) for name in BUNDLE_OPTIONS}
    folder = bundle(arguments.source, arguments.folder, **options)
    print(f"Bundle: {folder}. Copy it to a machine with numpy, and there run `python {folder.name}/run.py`.")


def _tracker(arguments: argparse.Namespace) -> Tracker:
    address = validated(Devices, {"rpc_host": arguments.host, "rpc_port": arguments.port})
    return Tracker(address.rpc_host, address.rpc_port)


def _devices(arguments: argparse.Namespace) -> None:
    rows = [("key", "total", "free", "pending"), *(queue[:4] for queue in _tracker(arguments).queues().values())]
    width = max(len(row[0]) for row in rows)
    for key, *counts in rows:
        print(key.ljust(width), *(f"{count:>7}" for count in counts))


def _fleet(arguments: argparse.Namespace) -> None:
    from workbench.lab.devices.rpc.local_fleet import local_fleet

    tracker = _tracker(arguments)
    with local_fleet(arguments.servers, arguments.key, tracker.port, tracker.host):
        print(f"{arguments.servers} server(s) with the key {arguments.key!r} are on {tracker}. Ctrl-C stops them.")
        print("They run any code that is sent to them, without authentication.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


def _get_emulators(arguments: argparse.Namespace) -> None:
    from workbench.lab.devices.emulators import install

    install.get_emulators()
    if arguments.arm:
        install.get_arm_runtime()


def _doctor(_: argparse.Namespace) -> int:
    from workbench.cli.doctor import examine

    findings = examine()
    for finding in findings:
        mark = "ok" if finding.works else "BROKEN" if finding.required else "missing"
        print(f"{mark:8}{finding.ability:28}{finding.detail}")
    broken = [finding for finding in findings if finding.required and not finding.works]
    for finding in broken:
        print(f"workbench: {finding.ability}: {finding.detail}", file=sys.stderr)
    return FAILED if broken else COMPLETE
