"""Causal attention over a cache, to which it first adds the new tokens. It reads only the part that is filled."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import as_tir
from workbench.compiler.targets.cpu import Cpu

BLOCK = 64  # positions. A cache holds a whole number of these
ROWS = 4  # of a job


@dataclass(frozen=True)
class CachedAttention:
    """Its operands are the queries, keys and values as [token, head, channel]; the start; the cache; and the result.

    The start is the first token's position. There is one token, or else their number varies. For each head, the
    cache has the keys as [vector of positions, channel, lane], so that scores need no sum across lanes, and then the
    values by position.
    """

    tokens: int
    heads: int
    cached_heads: int  # of keys and values; each serves an equal share of the query heads
    channels: int
    context: int
    scale: float
    window: int  # the positions that a token sees, its own too; 0 for all
    cap: float  # scores are soft-capped to this by tanh; 0 for no cap
    cpu: Cpu

    def function(self) -> tirx.PrimFunc:
        own, shared = ((self.tokens, count, self.channels) for count in (self.heads, self.cached_heads))
        shapes = {"queries": own, "keys": shared, "values": shared, "start": (1,)}
        shapes |= {"cache": (2 * self.cached_heads * self.context * self.channels,), "result": own}
        buffers = [
            tirx.decl_buffer([*map(as_tir, s)], "int32" if name == "start" else "float32", name)
            for name, s in shapes.items()
        ]
        return _AttentionWriter(self, buffers).write()


class _AttentionWriter(LoopWriter):
    """The kernel's loops. A job computes a few rows: their scores, their softmax, and their sums of the values."""

    def __init__(self, sizes: CachedAttention, buffers: list[Any]) -> None:
        super().__init__(buffers)
        self._sizes, self._lanes, self._channels = sizes, sizes.cpu.lanes, Vectors(sizes.channels, sizes.cpu.lanes)
        self._queries, self._keys, self._values, start, self._cache, self._result = buffers
        self._start, self._group = start[0], sizes.heads // sizes.cached_heads
        # A job's rows share their keys: they are several tokens of one head, or one token's several heads.
        self._rows = divisors(self._group, ROWS)[-1] if sizes.tokens == 1 else ROWS
        self._width = 4 if sizes.cpu.registers > 16 else 2  # vectors in a row of a register tile

    def write(self) -> tirx.PrimFunc:
        sizes = self._sizes
        with self.loops({"head": sizes.cached_heads, "token": sizes.tokens}) as (head, token):
            at = self._start + token
            with self.loop("channel", sizes.channels) as channel:
                place = self._key(head, at // self._lanes, channel, at % self._lanes)
                self.assign(self._cache, [place], self._keys[token, head, channel])
            with self.loop("channel", sizes.channels) as channel:
                self.assign(self._cache, [self._value(head, at, channel)], self._values[token, head, channel])
        blocks, rows = ceil_div(sizes.tokens, self._rows), range(self._rows)
        with self.jobs(
            "job", sizes.heads // self._rows if sizes.tokens == 1 else sizes.heads * blocks, sizes.cpu.threads > 1
        ) as job:
            if sizes.tokens == 1:
                self._job([(0, job * self._rows + row) for row in rows])
            else:  # the last block repeats the last token
                self._job(
                    [(tirx.min(job % blocks * self._rows + row, sizes.tokens - 1), job // blocks) for row in rows]
                )
        return self.function()

    def _key(self, head: Index, vector: Index, channel: Index, lane: Index) -> Index:
        start = (2 * head * self._sizes.context + vector * self._lanes) * self._sizes.channels
        return start + channel * self._lanes + lane

    def _value(self, head: Index, position: Index, channel: Index) -> Index:
        return ((2 * head + 1) * self._sizes.context + position) * self._sizes.channels + channel

    def _job(self, places: list[tuple[Index, Index]]) -> None:
        """Each row's place is its token and its head."""
        sizes, step = self._sizes, self._width * self._lanes
        seen = [self._start + token for token, _ in places]
        first = tirx.max(seen[0] + 1 - sizes.window, 0) // step if sizes.window else 0
        steps, head = seen[-1] // step + 1 - first, places[0][1] // self._group
        self._scores = self.allocate("scores", (self._rows, sizes.context + self._lanes), scope="global")
        with self.loop("step", steps) as each:
            self._score(head, places, seen, (first + each) * step)
        for row in range(self._rows):
            self._softmax(row, first, steps)
        self._weighted_values(head, places, first * step, seen[-1])

    def _sums(self, tile: dict[str, int], name: str, count: Index, term: Callable, finish: Callable) -> None:
        """Adds up `term(step, row, vector, lane)` in a register tile, and gives each sum to `finish`."""
        sums = self.allocate("sums", (self._rows, *tile.values()))
        for row in range(self._rows):
            with self.register_tile(tile) as at:
                self.assign(sums, (row, *at), 0)
        with self.loop(name, count) as step:
            for row in range(self._rows):
                with self.register_tile(tile) as at:
                    self.accumulate(sums, (row, *at), term(step, row, *at))
        for row in range(self._rows):
            with self.register_tile(tile) as at:
                finish(sums[row, *at], row, *at)

    def _score(self, head: Index, places: list[Any], seen: list[Any], left: Index) -> None:
        sizes = self._sizes

        def term(channel: Index, row: int, vector: Index, lane: Index) -> Any:
            key = self._cache[self._key(head, left // self._lanes + vector, channel, lane)]
            return self._queries[*places[row], channel] * key

        def finish(total: Any, row: int, vector: Index, lane: Index) -> None:
            at, score = left + vector * self._lanes + lane, total * sizes.scale
            score = tirx.tanh(score * (1 / sizes.cap)) * sizes.cap if sizes.cap else score
            is_seen = tirx.all(at <= seen[row], at > seen[row] - sizes.window) if sizes.window else at <= seen[row]
            self.assign(self._scores, (row, at), tirx.Select(is_seen, score, tirx.const(-math.inf, "float32")))

        self._sums({"vector": self._width, "lane": self._lanes}, "channel", sizes.channels, term, finish)

    def _softmax(self, row: int, first: Index, steps: Index) -> None:
        """Replaces a row's scores by their exponentials, and stores the reciprocal of their sum after them."""
        lanes, scores, total = self._lanes, self._scores, self.allocate("total", (self._lanes,))

        @contextmanager
        def positions() -> Iterator[tuple[Index, Index]]:
            tile = {"vector": self._width, "lane": lanes}
            with self.loop("step", steps) as step, self.register_tile(tile) as (vector, lane):
                yield (first + step) * (self._width * lanes) + vector * lanes + lane, lane

        def reduce(combine: Any, identity: float) -> None:
            self.fill(total, {"lane": lanes}, identity)
            with positions() as (at, lane):
                self.accumulate(total, [lane], scores[row, at], combine)
            self.combine_lanes(total, lanes, combine)

        reduce(tirx.max, -math.inf)
        with positions() as (at, _):
            self.assign(scores, (row, at), tirx.exp(scores[row, at] - total[0]))
        reduce(tirx.Add, 0.0)
        self.assign(scores, (row, self._sizes.context), 1 / total[0])

    def _weighted_values(self, head: Index, places: list[Any], first: Index, last: Index) -> None:
        width = divisors(self._channels.count, self._width)[-1]

        def term(step: Index, row: int, vector: Index, lane: Index) -> Any:
            channel = self._channels.element(panel * width + vector, lane)
            return self._scores[row, first + step] * self._cache[self._value(head, first + step, channel)]

        def finish(total: Any, row: int, vector: Index, lane: Index) -> None:
            channel = self._channels.element(panel * width + vector, lane)
            self.assign(self._result, (*places[row], channel), total * self._scores[row, self._sizes.context])

        with self.loop("panel", self._channels.count // width) as panel:
            self._sums({"vector": width, "lane": self._channels.lanes}, "position", last + 1 - first, term, finish)
