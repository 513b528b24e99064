"""What the Python interface requires before it times anything."""

from typing import Any

from workbench.common.errors import InputError
from workbench.lab.devices.spec import DeviceSpec
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.runtime.targets import is_hexagon, parse_target


def require_rounds(rounds: Any) -> None:
    if not isinstance(rounds, int) or rounds < 3:
        raise InputError(f"rounds: must be a whole number of at least 3, got {rounds!r}")


def example_of(program: Program) -> Example:
    if program.example is None:
        raise InputError("inputs: a program is checked before it is timed; compile it with example inputs")
    return program.example


def require_clock(name: str, spec: DeviceSpec) -> None:
    """Refuse ARM's emulator, which cannot time anything. Hexagon's counts packets, from which a time is modelled."""
    if spec.emulated and not is_hexagon(parse_target(spec.target)):
        raise InputError(f"{name} runs under an emulator, which checks it but cannot time it; give it an rpc_key")
