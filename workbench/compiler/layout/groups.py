"""Finds calls that can become one, because nothing else reads what they pass to each other."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from workbench.compiler.layout.steps import Step, Steps
from workbench.compiler.layout.views import Storage

MAX_PARTS = 10


class Groups:
    def __init__(self, steps: Steps) -> None:
        self._calls = list(steps.calls)
        self._readers: dict[Storage, set[int | None]] = defaultdict(set)
        self._writers: dict[Storage, list[int]] = defaultdict(list)
        for number, step in enumerate(self._calls):
            for view in step.inputs:
                self._readers[view.storage].add(number)
            for view in step.outputs:
                self._writers[view.storage].append(number)
        for view in steps.outputs:
            self._readers[view.storage].add(None)

    def ending_at(
        self,
        last: int,
        joins: Callable[[Step, Sequence[Step]], bool],
        is_first: Callable[[Step], bool] = lambda _: False,
    ) -> list[int]:
        """The numbers of a group's calls. It takes in each that `joins` it, and whose result only the group reads."""
        group, waiting, writers = [last], {view.storage for view in self._calls[last].inputs}, self._writers
        while len(group) < MAX_PARTS and (found := [max(writers[each]) for each in waiting if len(writers[each]) == 1]):
            step = self._calls[number := max(found)]
            waiting -= {view.storage for view in step.outputs}
            is_private = self._readers[step.outputs[0].storage] <= set(group)
            if is_private and joins(step, [self._calls[each] for each in group]):
                group.insert(0, number)
                waiting |= set() if is_first(step) else {view.storage for view in step.inputs}
        return group
