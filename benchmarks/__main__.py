import argparse
import importlib
from pathlib import Path

from workbench.common import host
from workbench.common.errors import InputError
from workbench.common.precisions import BFLOAT16

BENCHMARKS = (
    "networks",
    "algorithms",
    "compiling",
    "drop_in",
    "from_c",
    "conformance",
    "graphs",
    "gpus",
    "gpu_graphs",
    "files",
    "varying",
    "varying_graphs",
    "decoding",
    "int8",
    "int8_graphs",
    "precision",
    "unseen",
    "shapes",
    "pretrained",
    "verdicts",
    "gate",
    "profiler",
    "faults",
    "kernelbench",
    "across_tasks",
    "throughput",
    "arena",
    "history",
    "rpc",
    "reading",
)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"Any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("outputs/bench"), help="Where the tables go")
    parser.add_argument("--models", help="Comma-separated, in place of a benchmark's own list")
    parser.add_argument("--minutes", type=float, default=0.5, help="Tuning time for each network and thread count")
    parser.add_argument("--threads", type=int, help="For `networks`, `algorithms` and `kernelbench`: only this count")
    parser.add_argument("--dtype", default="float32", choices=["float32", BFLOAT16], help="For the networks and graphs")
    parser.add_argument("--peers", type=lambda text: text.split(","), help="For `networks` and `arena`: only these")
    parser.add_argument(
        "--logs", type=Path, default=Path("data/spaces"), help="A folder of measured tables, for `arena`"
    )
    parser.add_argument("--suite", type=Path, default=Path("KernelBench"), help="Its folder, for `kernelbench`")
    parser.add_argument("--resume", action="store_true", help="Keep what a long benchmark left in --out")
    parser.add_argument("--draw", type=int, help="Only this many cases or seeds, where there are many")
    parser.add_argument("--tiny", action="store_true", help="The smallest sizes: a test that the benchmark runs")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {unknown.pop()}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(host.machine(), host.versions(), sep="\n")
    for name in arguments.names or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        try:
            importlib.import_module(f"benchmarks.{name}").main(arguments)
        except InputError as error:
            print(f"{name} could not run: {error}")


if __name__ == "__main__":
    main()
