import argparse
from collections.abc import Sequence

import pandas as pd


def models(arguments: argparse.Namespace, default: Sequence[str]) -> Sequence[str]:
    return arguments.models.split(",") if arguments.models else default


def publish(arguments: argparse.Namespace, name: str, table: pd.DataFrame) -> None:
    table.to_csv(arguments.out / f"{name}.csv", index=False)
    print(table.to_string(index=False, float_format=lambda value: f"{value:.4g}"), end="\n\n", flush=True)
