"""`workbench.passes`."""

import pandas as pd

from workbench.compiler.backends.base import backend_for
from workbench.compiler.targets.resolving import TargetLike, resolve_target


def passes(target: TargetLike = None) -> pd.DataFrame:
    """The compiler's passes for a target, by default this CPU, in the order that they run.

    The columns are `name`, `description`, `optional` (whether `disable` takes it) and `works_on`.
    A bad target raises InputError.
    """
    columns = ["name", "description", "optional", "works_on"]
    listed = backend_for(resolve_target(target)).passes
    return pd.DataFrame([[getattr(each, name) for name in columns] for each in listed], columns=columns)
