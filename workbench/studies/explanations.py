"""Shows what `explain` and `importance` find, in the same way in every notebook."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.common.errors import InputError
from workbench.common.host import find_tool
from workbench.common.tables import number
from workbench.lab.explaining.packets import PacketExplanation
from workbench.lab.search.importance import importance
from workbench.reports.plots import explanation_plots
from workbench.reports.session.run import Run

MAX_LOOPS = 5
LEAST_EXPLAINED = 0.3  # of the variance; below this, the times are mostly noise to the forest


def of(explain: Callable[..., Any], *arguments: Any) -> Any:
    """Return the explanation, or None on a machine without llvm-mca, where the rest of a study still works."""
    return explain(*arguments) if find_tool("llvm-mca") else None


def show(run: Run, name: str, explanations: Mapping[str, Any]) -> None:
    """Plot the explanations side by side, and list their advice."""
    if not (explanations := {label: why for label, why in explanations.items() if why}):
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
    if not why:
        run.show(pd.DataFrame(), if_empty="This step is not explained, because llvm-mca is missing.")
        return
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
        values = [run.fact(f"its {name} value", row.value) for name, row in (("worst", worst), ("best", best))]
        yield (
            f"The decision that matters most is “{first.knob}”. By a model of the trials, the kernel takes "
            f"{number(times)} times as long with “{values[0]}” as with “{values[1]}”."
        )
