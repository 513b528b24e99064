"""Being removed: use `resolving.resolve_strategy`."""

from dataclasses import replace
from typing import Any

from workbench.lab.search.adapter import Adapter, as_candidate  # noqa: F401
from workbench.lab.search.built_in import RandomSearch  # noqa: F401
from workbench.lab.search.options import BayesianOptions, SearchOptions
from workbench.lab.search.resolving import Search, resolve_strategy


class _Never(type):
    def __call__(cls, **options: Any) -> Any:
        from workbench.lab.search import built_in

        return built_in.BayesianSearch(**options)


class BayesianSearch(metaclass=_Never): ...


def built_in(name: str, options: BayesianOptions, population: int) -> Search:
    chosen = options.model_dump(include=set(BayesianOptions.model_fields))
    search = resolve_strategy(name, SearchOptions(**chosen, population=population))
    return replace(search, create=search.for_kernel)
