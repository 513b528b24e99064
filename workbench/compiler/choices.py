"""The choices between algorithms that passes make. A search or a record can overrule each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeVar

T = TypeVar("T")
DIRECT, APART = "direct", "apart"
WINOGRAD, STRASSEN = "winograd", "strassen"  # the passes whose choices change how weights are packed
MOST_TRIED = 5
# Stands for the first release's choices. Its records name kernels, but no algorithms.
FIRST_RELEASE: Mapping[str, str] = MappingProxyType({})


def layer_key(kind: str, layer: str) -> str:
    """For a layer's algorithm, whatever its shapes."""
    return f"{kind} of {layer}"


@dataclass
class Choice:
    """For all the layers of one shape."""

    kind: str  # the pass that makes it
    algorithms: tuple[str, ...]  # the default, then the others that are worth a measurement
    taken: str
    layers: set[str] = field(default_factory=set)


@dataclass
class Choices:
    given: Mapping[str, str] = field(default_factory=dict)  # algorithms by key, by `layer_key`, or for all of a kind
    made: dict[str, Choice] = field(default_factory=dict)

    def choose(self, kind: str, shapes: str, offers: Mapping[str, T], first: str, layers: Iterable[str]) -> T:
        """`offers` has the default first, and the rest by their promise. `first` is the first release's."""
        key, layers = f"{kind} {shapes}", list(layers)
        given = (self.given.get(each, "") for each in (key, *(layer_key(kind, layer) for layer in layers), kind))
        wanted = [first] if self.given is FIRST_RELEASE else given
        taken = next(each for each in (*wanted, *offers) if each in offers)
        self.made.setdefault(key, Choice(kind, tuple(offers)[:MOST_TRIED], taken)).layers.update(layers)
        return offers[taken]

    def keeps_first_release(self, route: str) -> bool:
        """Whether to take a whole route that only the first release's records ask for. No search tries it."""
        keeps = self.choose("route", route, {"current": False, route: True}, route, ())
        self.made[f"route {route}"].algorithms = ("current",)
        return keeps
