"""The `workbench` command. Heavy imports wait until a command needs them."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench import tune_command
from workbench.errors import InputError, RunError
from workbench.parameter_files import read_parameters
from workbench.parameters import NOTEBOOKS
from workbench.runs import OUTPUTS
from workbench.shipped import parameters_path

COMPLETE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
    parser = argparse.ArgumentParser(
        prog="workbench", description="Tune, profile and benchmark models with Apache TVM."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    run = add("run", _run, "Run one notebook into a run folder")
    run.add_argument("notebook", help=f"One of {', '.join(NOTEBOOKS)}")
    tune = add("tune", _tune, "Run the tuning notebook with the flags of TVM-Benchmarking")
    tune_command.add_flags(tune)
    for subparser in (run, tune):
        subparser.add_argument(
            "-f",
            dest="files",
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help="A YAML or JSON parameter file",
        )
        subparser.add_argument(
            "-p",
            dest="pairs",
            action="append",
            default=[],
            nargs=2,
            metavar=("NAME", "VALUE"),
            help="A parameter; it overrides files",
        )
        subparser.add_argument("--out", metavar="DIR", help="The run folder; the same folder again resumes")
    add("report", _report, "Run every notebook with its quick parameters, and write outputs/index.html")
    add("doctor", _doctor, "Say what this machine can do, and how to get the rest")
    return parser


def _values(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: value for path in arguments.files for name, value in read_parameters(path).items()}
    return values | dict(arguments.pairs) | ({"out": arguments.out} if arguments.out else {})


def _run(arguments: argparse.Namespace) -> None:
    from workbench.batch import run_notebook

    run_notebook(arguments.notebook, _values(arguments))


def _tune(arguments: argparse.Namespace) -> None:
    tune_command.tune(arguments, _values(arguments))


def _report(_: argparse.Namespace) -> int:
    from workbench.batch import run_notebook
    from workbench.views.pages import write_index

    status = COMPLETE
    for notebook in NOTEBOOKS:
        print(f"== {notebook}", flush=True)
        try:
            run_notebook(notebook, read_parameters(parameters_path(notebook, "quick")))
        except RunError as error:
            print(f"workbench: {notebook}: {error}", file=sys.stderr)
            status = FAILED
    print(f"Index: {write_index(OUTPUTS)}")
    return status


def _doctor(_: argparse.Namespace) -> int:
    from workbench.doctor import examine

    findings = examine()
    for finding in findings:
        mark = "ok" if finding.works else "BROKEN" if finding.required else "missing"
        print(f"{mark:8}{finding.ability:28}{finding.detail}")
    broken = [finding for finding in findings if finding.required and not finding.works]
    for finding in broken:
        print(f"workbench: {finding.ability}: {finding.detail}", file=sys.stderr)
    return FAILED if broken else COMPLETE
