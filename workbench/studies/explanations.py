"""Shows what `explain` and `importance` find, in the same way in every notebook."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.common.errors import InputError
from workbench.lab.explaining.packets import PacketExplanation
from workbench.lab.search.importance import importance
from workbench.reports.plots import explanation_plots
from workbench.reports.session.run import Run

MAX_LOOPS = 5
LEAST_EXPLAINED = 0.3  # of the variance; below this, the times are mostly noise to the forest


def show(run: Run, name: str, explanations: Mapping[str, Any]) -> None:
    """Plot the explanations side by side, and list their advice."""
    if not explanations:
        return
    if isinstance(next(iter(explanations.values())), PacketExplanation):
        tables = [why.packets.assign(variant=label) for label, why in explanations.items()]
        run.plot(name, explanation_plots.slots(pd.concat(tables[:MAX_LOOPS])))
    else:
        tables = [why.bounds.assign(kernel=f"{label}:") for label, why in explanations.items()]
        run.plot(name, explanation_plots.bounds(pd.concat(tables)))
    rows = [(label, why.bound or "none", why.advice) for label, why in explanations.items()]
    run.show(pd.DataFrame(rows, columns=["kernel", "bound", "advice"]), save_as=f"{name}_advice")


def show_step(run: Run, why: Any) -> None:
    """Show one explanation's verdict and advice, with its bounds and its hot loop folded away."""
    run.show(pd.DataFrame([{"median_ms": why.measured_ms, "bound": why.bound or "none", "advice": why.advice}]))
    run.show_code("Its bounds and its hot loop", repr(why))


def show_knobs(run: Run, trials: pd.DataFrame) -> list[str]:
    """Plot the knobs' importance, and return the findings. With too few trials there is nothing to show."""
    try:
        table = importance(trials)
    except InputError:
        run.show(pd.DataFrame(), if_empty="There are too few trials of one kernel to say which decisions matter.")
        return []
    run.plot("importance", explanation_plots.knobs(table))
    return list(_knob_findings(run, table))


def _knob_findings(run: Run, table: pd.DataFrame) -> Iterator[str]:
    if (first := table.iloc[0]).explained >= LEAST_EXPLAINED:
        rows = table[table.knob == first.knob]
        best, worst = rows.loc[rows.relative_time.idxmin()], rows.loc[rows.relative_time.idxmax()]
        times = run.fact("the time with the main knob's worst value, over its best", worst.relative_time)
        yield (
            f"The decision that matters most is “{first.knob}”. By a model of the trials, the kernel takes "
            f"{times:.2f} times as long with {worst.value} as with {best.value}."
        )
