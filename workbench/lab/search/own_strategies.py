"""Being removed: use `resolving.resolve_strategy`."""

from dataclasses import replace
from typing import Any

from workbench.lab.search.resolving import Search, resolve_strategy


def own_search(name: str, given: Any) -> Search:
    search = resolve_strategy(given, name=name)
    return replace(search, create=search.for_kernel)
