"""The algorithms that a tuned program takes, as they are stored beside its schedules."""

from collections.abc import Iterable
from pathlib import Path

import pydantic

from workbench.common.errors import InputError
from workbench.common.files import decoded, write_atomically
from workbench.compiler.plan import Plan
from workbench.compiler.records.file_names import ALGORITHMS
from workbench.runtime.targets import describe


class AlgorithmRecord(pydantic.BaseModel, frozen=True):
    target: str
    choice: str  # the pass, and the shapes of the layers
    algorithm: str


_FILE = pydantic.TypeAdapter(list[AlgorithmRecord])


def write_algorithms(folder: Path, plan: Plan) -> None:
    """Defaults too: the schedules beside them fit only these kernels, whatever a later version's defaults are."""
    target = describe(plan.target)
    records = [AlgorithmRecord(target=target, choice=key, algorithm=name) for key, name in plan.algorithms.items()]
    if records:
        write_atomically(folder / ALGORITHMS, _FILE.dump_json(records, indent=1).decode() + "\n")


def by_choice(records: Iterable[AlgorithmRecord]) -> dict[str, str]:
    return {each.choice: each.algorithm for each in records}


def read_algorithms(folder: Path) -> list[AlgorithmRecord]:
    if not (path := folder / ALGORITHMS).is_file():
        return []
    try:
        return _FILE.validate_json(decoded(path.read_bytes()))
    except pydantic.ValidationError as error:
        raise InputError(f"records: {path} cannot be read: {error.errors()[0]['msg']}") from error
