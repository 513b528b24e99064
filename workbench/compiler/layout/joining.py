"""Joins kernel calls into one, where nothing else reads what they pass to each other."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.steps import Step, Steps
from workbench.compiler.layout.views import Storage

MAX_PARTS = 10


class Joiner:
    """Finds groups among the calls as they were planned, and collects the joined calls that replace them."""

    def __init__(self, steps: Steps) -> None:
        self._calls = steps.calls
        self.calls = dict(enumerate(steps.calls))  # by their first numbers, with the replacements so far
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
        """Returns the call numbers of a group. A call is added if it `joins`, and only the group reads its result."""
        group, waiting, writers = [last], {view.storage for view in self._calls[last].inputs}, self._writers
        while len(group) < MAX_PARTS and (found := [max(writers[each]) for each in waiting if len(writers[each]) == 1]):
            step = self._calls[number := max(found)]
            waiting -= {view.storage for view in step.outputs}
            is_private = self._readers[step.outputs[0].storage] <= set(group)
            if is_private and joins(step, [self._calls[each] for each in group]):
                group.insert(0, number)
                waiting |= set() if is_first(step) else {view.storage for view in step.inputs}
        return group

    def replace(self, group: Sequence[int], step: Step) -> None:
        for number in group[:-1]:
            del self.calls[number]
        self.calls[group[-1]] = step

    def finish(self) -> None:
        self._calls[:] = self.calls.values()


def joined(parts: Sequence[Step], kernel: Callable[[tuple[Operand, ...], tuple[tuple[int, ...], ...]], Kernel]) -> Step:
    """One call in place of several, of which only the last has a result that others read.

    `kernel` takes its operands, and the numbers of each part's inputs among those and then the parts' results.
    """
    between = [part.outputs[0] for part in parts[:-1]]
    inputs = list(dict.fromkeys(view for part in parts for view in part.inputs if view not in between))
    views = [*inputs, *parts[-1].outputs]
    operands = tuple(Operand(view.storage.size, view.storage.dtype) for view in views)
    numbers = tuple(tuple([*views, *between].index(view) for view in part.inputs) for part in parts)
    layers = tuple(dict.fromkeys(layer for part in parts for layer in part.layers))
    return Step(kernel(operands, numbers), inputs, parts[-1].outputs, layers, outer_shapes(parts))


def outer_shapes(parts: Sequence[Step]) -> str:
    return f"{parts[0].shapes.partition(' -> ')[0]} -> {parts[-1].shapes.partition(' -> ')[2]}"
