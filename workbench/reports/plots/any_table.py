"""`workbench.plot`: chooses the usual plot for a table."""

import pandas as pd

from workbench.common.errors import InputError
from workbench.reports.plots import kernel_plots, profile_plots, race_plots
from workbench.reports.plots.theme import Plot


def _minimized(trials: pd.DataFrame) -> Plot:
    return kernel_plots.trials(trials.assign(strategy="best so far", gflops=0, evidence="as the objective gave them"))


# A table is drawn by the first entry whose columns it has.
PLOTS = (
    ({"size", "variant", "median_ms", "gflops"}, kernel_plots.sizes),
    ({"variant", "median_ms", "ratio", "verdict"}, race_plots.ratios),
    ({"trial", "strategy", "latency_ms", "gflops"}, kernel_plots.trials),
    ({"trial", "latency_ms", "best_ms"}, _minimized),
    ({"kernel", "intensity", "peak_gflops"}, kernel_plots.roofline),
    ({"layer", "difference_ms"}, profile_plots.difference),
    ({"kernel", "family", "total_ms"}, profile_plots.top_kernels),
)


def plot(table: pd.DataFrame) -> Plot:
    """Draw the usual plot of a table that the workbench returned.

    Jupyter shows the result, and `.figure` is its matplotlib figure. Any other table raises InputError.
    """
    for columns, draw in PLOTS if isinstance(table, pd.DataFrame) and len(table) else ():
        if columns <= set(table) and (drawn := draw(table)):
            return drawn
    raise InputError(
        "table: must have rows, and come from race, race_sizes, minimize, a kernel's trials or roofline, "
        "or a profile's operators or difference"
    )
