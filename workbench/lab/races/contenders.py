"""The variants that take part in a race."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.lab.devices.device import Device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.clock import Runner
from workbench.runtime.checking import Allowance
from workbench.runtime.example import Example, stored_allowances
from workbench.runtime.manifest import EXAMPLE, read_manifest


@dataclass(frozen=True)
class Contender:
    """One variant in a race: how to load it on a device, and how to check it."""

    name: str
    open: Callable[[Device], Runner]
    tolerance: float = FLOAT32.tolerance
    with_torch: bool = False
    bytes_and_flops: tuple[int, int] = (0, 0)  # these set its timeout over RPC
    allowances: tuple[Allowance, ...] = ()
    more_examples: tuple[Example, ...] = ()  # it is checked on these as well as on the race's inputs
    # A quantised program is checked on this. `tolerance` then limits its loss against the race's reference.
    own_source: Example | None = None
    spec: DeviceSpec | None = None  # on this machine, another device or thread count than the race's
    program: str = ""  # as in `Measurement`
    comment: str = ""
    in_process: bool = False  # for a user's function, which may hold what cannot be sent to a worker


def exported(name: str, folder: Path, dtype: str = "float32") -> Contender:
    """Return the program that was exported to `folder` as a contender."""
    return Contender(
        name,
        lambda device: device.open(folder),
        PRECISIONS[dtype].tolerance,
        bytes_and_flops=bytes_and_flops(folder),
        allowances=stored_allowances(folder / EXAMPLE) if (folder / EXAMPLE).exists() else (),
        program=read_manifest(folder).identity,
    )


def bytes_and_flops(folder: Path) -> tuple[int, int]:
    return sum(path.stat().st_size for path in folder.iterdir()), 4 * read_manifest(folder).flops
