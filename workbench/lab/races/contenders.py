"""What takes part in a race. Each opens as a function of numpy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.lab.devices.device import Device, Runner
from workbench.lab.devices.spec import DeviceSpec
from workbench.runtime.checking import Allowance
from workbench.runtime.example import Example, stored_allowances
from workbench.runtime.manifest import EXAMPLE, read_manifest


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[Device], Runner]
    tolerance: float = FLOAT32.tolerance
    with_torch: bool = False
    bytes_and_flops: tuple[int, int] = (0, 0)  # to send and to run, which set its timeout over RPC
    allowances: tuple[Allowance, ...] = ()
    more_examples: tuple[Example, ...] = ()  # to be checked on, beside the race's own
    # For a quantised program. `tolerance` then limits its loss against the race's reference.
    own_source: Example | None = None
    spec: DeviceSpec | None = None  # on this machine, another device or thread count than the race's
    program: str = ""  # as in `Measurement`
    comment: str = ""
    in_process: bool = False  # for a user's function, which may hold what cannot be sent to a worker


def exported(name: str, folder: Path, dtype: str = "float32") -> Contender:
    allowances = stored_allowances(folder / EXAMPLE) if (folder / EXAMPLE).exists() else ()
    sizes, program = bytes_and_flops(folder), read_manifest(folder).identity
    return Contender(
        name, lambda device: device.open(folder), PRECISIONS[dtype].tolerance, False, sizes, allowances, program=program
    )


def bytes_and_flops(folder: Path) -> tuple[int, int]:
    return sum(path.stat().st_size for path in folder.iterdir()), 4 * read_manifest(folder).flops
