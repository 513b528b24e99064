"""Causal attention over a cache, to which it first adds the new tokens. It reads only the part that is filled."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.kernel import divisors
from workbench.compiler.kernels.nests import Body, loop, loops, register_tile, with_buffer
from workbench.compiler.targets.cpu import Cpu

BLOCK = 64  # positions. A cache holds a whole number of these


def _store(buffer: Any, value: Any, *at: Index) -> Any:
    return tirx.BufferStore(buffer, tirx.const(value, "float32") if isinstance(value, float) else value, list(at))


@dataclass(frozen=True)
class CachedAttention:
    """Its operands are the queries, keys and values as [token, head, channel]; the span; the cache; and the result.

    The span is the first token's position, and how many of the tokens are real. For each head, the cache has the keys
    as [vector of positions, channel, lane], so that scores need no sum across lanes, and then the values by position.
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
        shapes = {"queries": own, "keys": shared, "values": shared, "span": (2,)}
        shapes |= {"cache": (2 * self.cached_heads * self.context * self.channels,), "result": own}
        buffers = [tirx.decl_buffer(s, "int32" if name == "span" else "float32", name) for name, s in shapes.items()]
        stages = Stages(buffers)
        stages.add(_Nest(self, *stages.buffers).whole())
        return stages.function()


class _Nest:
    """The kernel's loops. A job computes a few rows: their scores, their softmax, and their sums of the values."""

    def __init__(self, sizes: CachedAttention, *buffers: Any) -> None:
        self._sizes, self._lanes, self._channels = sizes, sizes.cpu.lanes, Vectors(sizes.channels, sizes.cpu.lanes)
        self._queries, self._keys, self._values, span, self._cache, self._result = buffers
        self._start, self._count, self._group = span[0], span[1], sizes.heads // sizes.cached_heads
        # A job's rows share their keys: they are several tokens of one head, or one token's several heads.
        self._rows = divisors(sizes.tokens if sizes.tokens > 1 else self._group, 4)[-1]
        self._width = 4 if sizes.cpu.registers > 16 else 2  # vectors in a row of a register tile

    def whole(self) -> Any:
        sizes, shape = self._sizes, (self._rows, self._sizes.context + self._lanes)
        kind = tirx.ForKind.PARALLEL if sizes.cpu.threads > 1 else tirx.ForKind.SERIAL

        def job(number: Index) -> Any:
            return with_buffer("scores", shape, "global", lambda scores: self._job(number, scores))

        added = loops({"head": sizes.cached_heads, "token": self._count}, self._add)
        return tirx.stmt_seq(added, loop("job", sizes.heads * sizes.tokens // self._rows, job, kind))

    def _key(self, head: Index, vector: Index, channel: Index, lane: Index) -> Index:
        start = (2 * head * self._sizes.context + vector * self._lanes) * self._sizes.channels
        return start + channel * self._lanes + lane

    def _value(self, head: Index, position: Index, channel: Index) -> Index:
        return ((2 * head + 1) * self._sizes.context + position) * self._sizes.channels + channel

    def _add(self, head: Index, token: Index) -> list[Any]:
        at = self._start + token

        def key(channel: Index) -> Any:
            place = self._key(head, at // self._lanes, channel, at % self._lanes)
            return _store(self._cache, self._keys[token, head, channel], place)

        def value(channel: Index) -> Any:
            return _store(self._cache, self._values[token, head, channel], self._value(head, at, channel))

        return [loop("channel", self._sizes.channels, each) for each in (key, value)]

    def _job(self, number: Index, scores: Any) -> list[Any]:
        sizes, step = self._sizes, self._width * self._lanes
        rows = (number * self._rows + row for row in range(self._rows))
        places = [(row // sizes.tokens, row % sizes.tokens) for row in rows]  # head, token
        # A token that only pads the pass sees what the last real one does.
        seen = [self._start + tirx.min(token, self._count - 1) for _, token in places]
        first = tirx.max(seen[0] + 1 - sizes.window, 0) // step if sizes.window else 0
        steps, head = seen[-1] // step + 1 - first, places[0][0] // self._group

        def over_steps(body: Body) -> Any:
            return loop("step", steps, lambda each: body((first + each) * step))

        return [
            over_steps(lambda left: self._scores(head, places, seen, left, scores)),
            *(self._softmax(row, over_steps, scores) for row in range(self._rows)),
            self._weighted_values(head, places, first * step, seen[-1], scores),
        ]

    def _sums(self, vectors: int, lanes: int, name: str, count: Index, term: Body, finish: Body) -> Any:
        """Add up `term(step, row, vector, lane)` in a register tile, and give each sum to `finish`."""

        def tile(body: Body) -> list[Any]:
            return [register_tile({"vector": vectors, "lane": lanes}, body, row) for row in range(self._rows)]

        def body(sums: Any) -> list[Any]:
            return [
                *tile(lambda *at: _store(sums, 0.0, *at)),
                loop(name, count, lambda step: tile(lambda *at: _store(sums, sums[at] + term(step, *at), *at))),
                *tile(lambda *at: finish(sums[at], *at)),
            ]

        return with_buffer("sums", (self._rows, vectors, lanes), "local", body)

    def _scores(self, head: Index, places: list[Any], seen: list[Any], left: Index, scores: Any) -> Any:
        sizes = self._sizes

        def term(channel: Index, row: int, vector: Index, lane: Index) -> Any:
            key = self._cache[self._key(head, left // self._lanes + vector, channel, lane)]
            return self._queries[places[row][1], places[row][0], channel] * key

        def finish(total: Any, row: int, vector: Index, lane: Index) -> Any:
            at, score = left + vector * self._lanes + lane, total * sizes.scale
            score = tirx.tanh(score * (1 / sizes.cap)) * sizes.cap if sizes.cap else score
            is_seen = tirx.all(at <= seen[row], at > seen[row] - sizes.window) if sizes.window else at <= seen[row]
            return _store(scores, tirx.Select(is_seen, score, tirx.const(-math.inf, "float32")), row, at)

        return self._sums(self._width, self._lanes, "channel", sizes.channels, term, finish)

    def _softmax(self, row: int, over_steps: Body, scores: Any) -> Any:
        """Replace a row's scores by their exponentials, and store the reciprocal of their sum after them."""
        lanes, axes = self._lanes, {"vector": self._width, "lane": self._lanes}

        def over_row(body: Body) -> Any:
            return over_steps(lambda left: register_tile(axes, lambda v, lane: body(left + v * lanes + lane, lane)))

        def reduced(total: Any, combine: Any, start: float) -> list[Any]:
            def update(lane: Index, term: Any) -> Any:
                return _store(total, combine(total[lane], term), lane)

            halves = (lanes >> level for level in range(1, lanes.bit_length()))
            return [
                register_tile({"lane": lanes}, lambda lane: _store(total, start, lane)),
                over_row(lambda at, lane: update(lane, scores[row, at])),
                *(register_tile({"lane": n}, lambda n, lane: update(lane, total[n + lane]), n) for n in halves),
            ]

        def body(total: Any) -> list[Any]:
            return [
                *reduced(total, tirx.max, -math.inf),
                over_row(lambda at, _: _store(scores, tirx.exp(scores[row, at] - total[0]), row, at)),
                *reduced(total, tirx.Add, 0.0),
                _store(scores, 1 / total[0], row, self._sizes.context),
            ]

        return with_buffer("total", (lanes,), "local", body)

    def _weighted_values(self, head: Index, places: list[Any], first: Index, last: Index, scores: Any) -> Any:
        width = divisors(self._channels.count, self._width)[-1]

        def panel(number: Index) -> Any:
            def term(step: Index, row: int, vector: Index, lane: Index) -> Any:
                channel = self._channels.element(number * width + vector, lane)
                return scores[row, first + step] * self._cache[self._value(head, first + step, channel)]

            def finish(total: Any, row: int, vector: Index, lane: Index) -> Any:
                at = places[row][1], places[row][0], self._channels.element(number * width + vector, lane)
                return _store(self._result, total * scores[row, self._sizes.context], *at)

            return self._sums(width, self._channels.lanes, "position", last + 1 - first, term, finish)

        return loop("panel", self._channels.count // width, panel)
