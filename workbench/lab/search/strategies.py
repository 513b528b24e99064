"""Being removed: use `resolving.resolve_strategy`."""

from workbench.lab.search.built_in import BayesianSearch, RandomSearch  # noqa: F401
