"""Divides a search's trials among its tasks, much as Ansor does (Zheng and others, OSDI 2020)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

MIN_ROOM, MAX_ROOM = 0.04, 0.5  # the share of a kernel's time that tuning is assumed to be able to save
RECENT_TRIALS, RECENT_WEIGHT = 16, 0.2  # how far a task's latest progress counts, beside that room
FIRST_TRIALS, MAX_FIRST_TRIALS = 2, 8  # a task gets more than the former only while they fail


@dataclass(frozen=True)
class Claim:
    """What a task means to the model. Its times are those of all its calls."""

    calls: float = 1
    default_ms: float = math.nan  # with its default schedule, if that was timed
    least_ms: float = math.nan  # at the device's peak, if that is known


class Shares:
    """Says whose turn it is. Unless the tasks start from their defaults, each first gets a schedule, in their order."""

    def __init__(self, claims: Mapping[str, Claim], trials: int, is_equal: bool, from_default: bool) -> None:
        self._claims, self._trials, self._is_equal = dict(claims), trials, is_equal
        self._best: dict[str, list[float]] = {name: [] for name in claims}  # after each trial; infinite until one works
        self._needs_first = not from_default and len(claims) > 1
        self.spent = 0

    @property
    def is_over(self) -> bool:
        return self.spent >= self._trials or not self._claims

    def add(self, name: str, latency_ms: float | None) -> None:
        best = self._best.setdefault(name, [])
        best.append(min([latency_ms or math.inf, *best[-1:]]))
        self.spent += 1

    def retire(self, name: str) -> None:
        """Give the task no more turns, since its strategy has nothing new."""
        del self._claims[name]

    def lacks_schedule(self, name: str) -> bool:
        best = self._best[name]
        return self._needs_first and len(best) < MAX_FIRST_TRIALS and min(best, default=math.inf) == math.inf

    def next_turn(self, batch: int) -> tuple[str, int]:
        """Return the next task, and its number of trials. A strategy learns from one `batch` before the next."""
        left = self._trials - self.spent
        if name := next(filter(self.lacks_schedule, self._claims), None):
            return name, min(FIRST_TRIALS if self._trials >= 4 * len(self._best) else 1, left)
        if not self._is_equal:
            return max(self._claims, key=self._expected_gain), min(batch, left)
        spent = {name: len(self._best[name]) for name in self._claims}
        name, share = min(spent, key=spent.__getitem__), (sum(spent.values()) + left) // len(spent)
        return name, min(batch, max(share - spent[name], 1))

    def _expected_gain(self, name: str) -> float:
        """Estimate the milliseconds that the task's next trial takes off the model's time."""
        claim, best = self._claims[name], [each for each in self._best[name] if each < math.inf]
        known = [claim.calls * each for each in best[-1:]] + [claim.default_ms, claim.least_ms, 0]
        now = next(each for each in known if not math.isnan(each))
        # Kernels that move data are far from the peak, but no schedule brings them near it.
        room = min(max(1 - claim.least_ms / now, MIN_ROOM), MAX_ROOM) if now and claim.least_ms >= 0 else MAX_ROOM
        hoped = now * room / RECENT_TRIALS / (0.5 + len(self._best[name]) / RECENT_TRIALS) ** 1.5
        recent = min(claim.calls * (best[-RECENT_TRIALS:][0] - best[-1]), now) / RECENT_TRIALS if best else hoped
        return RECENT_WEIGHT * recent + (1 - RECENT_WEIGHT) * hoped
