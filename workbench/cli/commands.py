"""The `workbench` command. Heavy imports wait until a command needs them."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.cli import batch, runners, sweeps
from workbench.common import shipped
from workbench.common.errors import InputError, RunError, UndecidedError
from workbench.common.files import write_atomically
from workbench.common.validation import validated
from workbench.lab.devices.options import Devices
from workbench.lab.devices.tracker import Tracker, local_fleet
from workbench.reports.pages.pages import write_index
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.reports.runs.record import OUTPUTS

COMPLETE, FAILED, BAD_INPUT, UNDECIDED, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    # With nbformat, jsonschema would spend over a second on this optional grammar of IRIs, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.pop("command")(**arguments) or COMPLETE
    except KeyboardInterrupt:
        print("workbench: interrupted; the same --out folder resumes the run", file=sys.stderr)
        return INTERRUPTED
    except (InputError, RunError, OSError) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return (
            BAD_INPUT if isinstance(error, InputError) else UNDECIDED if isinstance(error, UndecidedError) else FAILED
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Tune, profile and benchmark with Apache TVM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        """Add a command, which is called with its arguments by name."""
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    runners.add_commands(add)
    sweep = add("sweep", sweeps.sweep, "Run every point of a grid, then compare them")
    sweep.add_argument("file", type=Path, help="Parameters with `notebook` and `grid`")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="By default outputs/sweep-NAME, where it also resumes")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="Run the points on this Dask scheduler's workers")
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
    for name in ("target", "dtype", "threads", "records", "calibration"):
        bundle.add_argument(f"--{name}", type=int if name == "threads" else str, help="As in the notebooks")

    devices = add("devices", _devices, "Show an RPC tracker's queue")
    fleet = add("fleet", _fleet, "Start a tracker and servers on this machine, until Ctrl-C")
    for subparser in (devices, fleet):
        subparser.add_argument("--host", "--rpc-host", default=Devices().rpc_host, help="Loopback by default")
        subparser.add_argument("--port", "--rpc-port", default=Devices().rpc_port)
    fleet.add_argument("--servers", type=int, default=2, choices=range(1, 65), metavar="N")
    fleet.add_argument("--key", default="local")

    add("doctor", _doctor, "Say what this machine can do, and how to get the rest")
    emulators = add("get-emulators", _get_emulators, "Fetch QEMU for Hexagon and ARM without root (Debian, Ubuntu)")
    emulators.add_argument("--arm", action="store_true", help="Also TVM's ARM runtime and its system libraries")
    return parser


def _report() -> int:
    status = COMPLETE
    # The run on one thread gives `compare`, which comes last, something to compare.
    for notebook, name in [("network_benchmark", "one_thread"), *((notebook, "quick") for notebook in NOTEBOOKS)]:
        print(f"== {notebook}, {name}", flush=True)
        try:
            path = shipped.ROOT / "parameters" / notebook / f"{name}.yaml"
            batch.run_notebook(notebook, read_parameters(path) if path.exists() else {})
        except (InputError, RunError) as error:
            print(f"workbench: {notebook}: {error}", file=sys.stderr)
            status = FAILED
    print(f"Index: {write_index(OUTPUTS)}")
    return status


def _publish(runs: list[Path], out: Path) -> None:
    from workbench.reports.pages.publishing import publish

    print(f"Site: {publish(runs, out)}")


def _init(folder: Path) -> None:
    sources = [*shipped.ROOT.glob("notebooks/*.ipynb"), *shipped.ROOT.glob("parameters/*/*.yaml")]
    copies = {source: folder / source.relative_to(shipped.ROOT) for source in sources}
    new = {source: copy for source, copy in copies.items() if not (copy.exists() or copy.is_symlink())}
    for source, copy in new.items():
        write_atomically(copy, source.read_bytes())
    print(f"Wrote {len(new)} files under {folder}; any that were there are unchanged.")


def _export_records(runs: list[str], out: Path) -> None:
    from workbench.compiler.records.record_files import export_records

    print(f"Wrote {export_records(runs, out)} records to {out}")


def _bundle(source: str, folder: Path, **options: Any) -> None:
    from workbench.cli.bundle import bundle

    folder = bundle(source, folder, **options)
    print(f"Bundle: {folder}. Copy it to a machine with numpy, and there run `python {folder.name}/run.py`.")


def _tracker(host: str, port: str) -> Tracker:
    address = validated(Devices, {"rpc_host": host, "rpc_port": port})
    return Tracker(address.rpc_host, address.rpc_port)


def _devices(host: str, port: str) -> None:
    rows = [("key", "total", "free", "pending"), *(queue[:4] for queue in _tracker(host, port).queues().values())]
    width = max(len(row[0]) for row in rows)
    for key, *counts in rows:
        print(key.ljust(width), *(f"{count:>7}" for count in counts))


def _fleet(host: str, port: str, servers: int, key: str) -> None:
    tracker = _tracker(host, port)
    with local_fleet(servers, key, tracker.port, tracker.host):
        print(f"{servers} server(s) with the key {key!r} are on {tracker}. Ctrl-C stops them.")
        print("They run any code that is sent to them, without authentication.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


def _get_emulators(arm: bool) -> None:
    from workbench.lab.devices.emulators import install

    install.get_emulators()
    if arm:
        install.get_arm_runtime()


def _doctor() -> None:
    from workbench.cli.doctor import examine

    findings = examine()
    for finding in findings:
        mark = "ok" if finding.works else "BROKEN" if finding.required else "missing"
        print(f"{mark:8}{finding.ability:28}{finding.detail}")
    if broken := [f"{each.ability}: {each.detail}" for each in findings if each.required and not each.works]:
        raise RunError("; ".join(broken))
