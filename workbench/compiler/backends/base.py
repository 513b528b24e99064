"""What a back end provides, and the choice of one for a target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import tvm

from workbench.common.errors import InputError
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import Pass
from workbench.compiler.plan import Plan
from workbench.compiler.targets.names import KINDS


class Backend(ABC):
    """A route from Relax to kernels. To add one, subclass this or another, with `@register`, and import its file in
    `backends/__init__.py`.
    """

    passes: ClassVar[Sequence[Pass]]  # from `compiler/pipelines.py`, or its own

    def accepts(self, target: tvm.target.Target) -> bool:
        """Returns whether it is the default for this target. Only a registered back end is asked."""
        return False

    @abstractmethod
    def plan(self, network: Network, options: Options) -> Plan:
        """Runs its Relax and graph passes, and cuts the network into kernels.

        It raises InputError for a network that it cannot compile.
        """


_REGISTERED: list[Backend] = []
B = TypeVar("B", bound=type[Backend])


def register(backend: B) -> B:
    """Registers a back end. Later ones are asked first, so a subclass can take some targets from its parent."""
    _REGISTERED.insert(0, backend())
    return backend


def backend_for(target: tvm.target.Target) -> Backend:
    if found := next((each for each in _REGISTERED if each.accepts(target)), None):
        return found
    raise InputError(f"target: the kind must be one of {', '.join(KINDS)}, got {target.kind.name!r}")
