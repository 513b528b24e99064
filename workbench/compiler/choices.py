"""The choices between algorithms that passes make. A search or a tuning record can overrule each of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
DIRECT, APART = "direct", "apart"
WINOGRAD, STRASSEN = "winograd", "strassen"  # the passes whose choices change how weights are packed
MOST_TRIED = 5
# With these algorithms, a GPU takes TVM's fusion and dlight's schedules in place of our kernels.
DLIGHT_ROUTE: Mapping[str, str] = {"route dlight": "dlight"}


@dataclass
class Choice:
    """The algorithm that a pass took for all the layers of one shape."""

    kind: str  # the pass that makes it
    algorithms: tuple[str, ...]  # the default, then the others that are worth a measurement
    taken: str
    layers: set[str] = field(default_factory=set)


@dataclass
class Choices:
    """The algorithms that the caller asks for, and the choices that the passes have made so far.

    For example, `{"winograd": "direct"}` asks for direct convolution everywhere. A key can also be that of one
    choice, which is the kind followed by the shapes.
    """

    given: Mapping[str, str] = field(default_factory=dict)
    made: dict[str, Choice] = field(default_factory=dict)

    def choose(
        self,
        kind: str,
        shapes: str,
        offers: Mapping[str, T],
        layers: Iterable[str],
        synonyms: Mapping[str, str] | None = None,
    ) -> T:
        """Returns the offer that was asked for by name, or else the first, and notes the choice.

        `offers` lists the most promising first. `synonyms` maps further names to the names of offers.
        """
        key, layers = f"{kind} {shapes}", list(layers)
        given = [self.given.get(each, "") for each in (key, kind)]
        wanted = [(synonyms or {}).get(name, name) for name in given]
        taken = next(each for each in (*wanted, *offers) if each in offers)
        self.made.setdefault(key, Choice(kind, tuple(offers)[:MOST_TRIED], taken)).layers.update(layers)
        return offers[taken]

    def takes_route(self, route: str, kind: str = "route") -> bool:
        """Returns whether this alternative for the whole model was asked for. No search tries one by itself."""
        is_taken = self.choose(kind, route, {"current": False, route: True}, ())
        self.made[f"{kind} {route}"].algorithms = ("current",)
        return is_taken
