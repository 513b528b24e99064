"""Says how sure a run's findings are, from its table of results."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from workbench.common.statistics import MIN_ROUNDS, NOISY_SPREAD, TOO_FEW, TOO_NOISY
from workbench.common.tables import counted

if TYPE_CHECKING:
    import pandas as pd

USUAL_CAVEAT = "Times are medians. Brackets and error bars give 95% intervals."
CORRECTED = " The intervals of ratios are corrected for the number of comparisons (Bonferroni)."


class Caveat(str):
    """A finding that says how far to trust the others. Reports and the index show it apart from them."""


def caveats(results: "pd.DataFrame", fact: Callable[[str, int], int]) -> Iterator[Caveat]:
    if "rounds" not in results or (timed := results.dropna(subset="rounds")).empty:
        return
    verdicts = list(timed.get("verdict", []))
    if (rounds := int(timed.rounds.min())) < MIN_ROUNDS or TOO_FEW in verdicts:
        which = "times and ratios" if rounds < MIN_ROUNDS else "so many ratios"
        yield Caveat(
            f"{fact('rounds', rounds)} rounds are too few for intervals on {which}, "
            "so their brackets and error bars give the least and the greatest value. More rounds would give intervals."
        )
    else:
        yield Caveat(USUAL_CAVEAT + (CORRECTED if verdicts else ""))
    if noisy := int((timed.get("spread", timed.rounds * 0) > NOISY_SPREAD).sum()):
        share = f"{fact('noisy timings', noisy)} of {counted(fact('timings', len(timed)), 'timing')}"
        yield Caveat(f"The machine was noisy during {share}. Their rows are marked.")
    if unsure := verdicts.count(TOO_NOISY):
        undecided = counted(fact("undecided comparisons", unsure), "comparison")
        yield Caveat(f"It was too noisy to decide {undecided}, which would need more rounds or a quieter machine.")
