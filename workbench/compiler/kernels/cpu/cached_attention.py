"""Causal attention over a cache, to which it first adds the new tokens. It reads only the part that is filled."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.kernel import divisors
from workbench.compiler.kernels.nests import Body, loop, register_tile, with_buffer
from workbench.compiler.targets.cpu import Cpu

BLOCK = 64  # positions. A cache holds a whole number of these


@dataclass(frozen=True)
class CachedAttention:
    """Its operands are the queries, keys and values as [token, head, channel]; the span; the cache; and the result.

    The span is the first token's position, and how many of the tokens are real. For each head, the cache has the keys
    as [vector of positions, channel, lane], so that scores need no sum across lanes, and then the values by position.
    """

    tokens: int
    heads: int
    cached_heads: int  # each serves as many of the others
    channels: int
    context: int
    scale: float
    window: int  # the positions that a token sees, its own too; 0 for all
    cap: float  # the limit to which tanh bends the scores; 0 for none
    cpu: Cpu

    def function(self) -> tirx.PrimFunc:
        own, shared = ((self.tokens, count, self.channels) for count in (self.heads, self.cached_heads))
        shapes = {"queries": own, "keys": shared, "values": shared, "span": (2,)}
        shapes |= {"cache": (2 * self.cached_heads * self.context * self.channels,), "result": own}
        stages = Stages(
            [tirx.decl_buffer(shape, "int32" if name == "span" else "float32", name) for name, shape in shapes.items()]
        )
        stages.add(_Nest(self, *stages.buffers).whole())
        return stages.function()


class _Nest:
    def __init__(self, sizes: CachedAttention, *buffers: Any) -> None:
        self._sizes, self._lanes, self._channels = sizes, sizes.cpu.lanes, Vectors(sizes.channels, sizes.cpu.lanes)
        self._queries, self._keys, self._values, span, self._cache, self._result = buffers
        self._start, self._count, self._group = span[0], span[1], sizes.heads // sizes.cached_heads
        # A tile's rows share their keys: they are several tokens of one head, or one token's several heads.
        self._rows, self._width = (
            divisors(sizes.tokens if sizes.tokens > 1 else self._group, 4)[-1],
            4 if sizes.cpu.registers > 16 else 2,
        )

    def whole(self) -> Any:
        sizes = self._sizes
        kind = tirx.ForKind.PARALLEL if sizes.cpu.threads > 1 else tirx.ForKind.SERIAL

        def job(number: Index) -> Any:
            return with_buffer(
                "scores", (self._rows, sizes.context + self._lanes), "global", lambda scores: self._job(number, scores)
            )

        added = loop(
            "head", sizes.cached_heads, lambda head: loop("token", self._count, lambda token: self._add(head, token))
        )
        return tirx.stmt_seq(added, loop("job", sizes.heads * sizes.tokens // self._rows, job, kind))

    def _key(self, head: Index, vector: Index, channel: Index, lane: Index) -> Index:
        return (
            (2 * head * self._sizes.context + vector * self._lanes) * self._sizes.channels
            + channel * self._lanes
            + lane
        )

    def _value(self, head: Index, position: Index, channel: Index) -> Index:
        return ((2 * head + 1) * self._sizes.context + position) * self._sizes.channels + channel

    def _add(self, head: Index, token: Index) -> list[Any]:
        at = self._start + token

        def key(channel: Index) -> Any:
            place = self._key(head, at // self._lanes, channel, at % self._lanes)
            return tirx.BufferStore(self._cache, self._keys[token, head, channel], [place])

        def value(channel: Index) -> Any:
            return tirx.BufferStore(self._cache, self._values[token, head, channel], [self._value(head, at, channel)])

        return [loop("channel", self._sizes.channels, each) for each in (key, value)]

    def _job(self, number: Index, scores: Any) -> list[Any]:
        sizes, step = self._sizes, self._width * self._lanes
        rows = (number * self._rows + row for row in range(self._rows))
        places = [(row // sizes.tokens, row % sizes.tokens) for row in rows]  # head, token
        # Tokens that only fill the pass up see what the last real one does.
        seen = [self._start + tirx.min(token, self._count - 1) for _, token in places]
        first = tirx.max(seen[0] + 1 - sizes.window, 0) // step if sizes.window else 0
        steps, head = seen[-1] // step + 1 - first, places[0][0] // self._group

        def over_steps(body: Body) -> Any:
            return loop("step", steps, lambda each: body((first + each) * step))

        return [
            over_steps(lambda left: self._scores(head, places, seen, left, scores)),
            *(self._softmax(row, over_steps, scores) for row in range(self._rows)),
            loop(
                "panel",
                self._channels.count // self._panel,
                lambda panel: self._mixed(head, places, panel, first * step, seen[-1], scores),
            ),
        ]

    def _tile(self, vectors: int, body: Body) -> list[Any]:
        axes = {"vector": vectors, "lane": self._lanes}
        return [register_tile(axes, body, row) for row in range(self._rows)]

    def _scores(self, head: Index, places: list[Any], seen: list[Any], left: Index, scores: Any) -> Any:
        sizes = self._sizes

        def body(sums: Any) -> list[Any]:
            def update(channel: Index, row: int, vector: Index, lane: Index) -> Any:
                key = self._cache[self._key(head, left // self._lanes + vector, channel, lane)]
                term = self._queries[places[row][1], places[row][0], channel] * key
                return tirx.BufferStore(sums, sums[row, vector, lane] + term, [row, vector, lane])

            def finish(row: int, vector: Index, lane: Index) -> Any:
                at, score = left + vector * self._lanes + lane, sums[row, vector, lane] * sizes.scale
                score = tirx.tanh(score * (1 / sizes.cap)) * sizes.cap if sizes.cap else score
                is_seen = tirx.all(at <= seen[row], *[at > seen[row] - sizes.window] * bool(sizes.window))
                return tirx.BufferStore(
                    scores, tirx.Select(is_seen, score, tirx.const(-math.inf, "float32")), [row, at]
                )

            return [
                *self._tile(self._width, lambda *at: tirx.BufferStore(sums, tirx.const(0, "float32"), list(at))),
                loop(
                    "channel", sizes.channels, lambda channel: self._tile(self._width, lambda *at: update(channel, *at))
                ),
                *self._tile(self._width, finish),
            ]

        return with_buffer("sums", (self._rows, self._width, self._lanes), "local", body)

    def _softmax(self, row: int, over_steps: Body, scores: Any) -> Any:
        """Leaves the powers, and after them the reciprocal of their sum."""
        lanes, axes = self._lanes, {"vector": self._width, "lane": self._lanes}

        def reduced(total: Any, combine: Any, start: float) -> list[Any]:
            def update(lane: Index, term: Any) -> Any:
                return tirx.BufferStore(total, combine(total[lane], term), [lane])

            halves = (lanes >> level for level in range(1, lanes.bit_length()))
            return [
                register_tile(
                    {"lane": lanes}, lambda lane: tirx.BufferStore(total, tirx.const(start, "float32"), [lane])
                ),
                over_steps(
                    lambda left: register_tile(
                        axes, lambda vector, lane: update(lane, scores[row, left + vector * lanes + lane])
                    )
                ),
                *(
                    register_tile({"lane": half}, lambda lane, half=half: update(lane, total[half + lane]))
                    for half in halves
                ),
            ]

        def body(total: Any) -> list[Any]:
            def power(at: Index) -> Any:
                return tirx.BufferStore(scores, tirx.exp(scores[row, at] - total[0]), [row, at])

            return [
                *reduced(total, tirx.max, -math.inf),
                over_steps(lambda left: register_tile(axes, lambda vector, lane: power(left + vector * lanes + lane))),
                *reduced(total, tirx.Add, 0),
                tirx.BufferStore(scores, 1 / total[0], [row, self._sizes.context]),
            ]

        return with_buffer("total", (lanes,), "local", body)

    @property
    def _panel(self) -> int:
        return divisors(self._channels.count, self._width)[-1]

    def _mixed(self, head: Index, places: list[Any], panel: Index, first: Index, last: Index, scores: Any) -> Any:
        axes = {"vector": self._panel, "lane": self._channels.lanes}

        def tile(body: Body) -> list[Any]:
            return [register_tile(axes, body, row) for row in range(self._rows)]

        def channel(vector: Index, lane: Index) -> Index:
            return self._channels.element(panel * self._panel + vector, lane)

        def body(sums: Any) -> list[Any]:
            def update(at: Index, row: int, vector: Index, lane: Index) -> Any:
                term = scores[row, at] * self._cache[self._value(head, at, channel(vector, lane))]
                return tirx.BufferStore(sums, sums[row, vector, lane] + term, [row, vector, lane])

            def finish(row: int, vector: Index, lane: Index) -> Any:
                value = sums[row, vector, lane] * scores[row, self._sizes.context]
                return tirx.BufferStore(self._result, value, [places[row][1], places[row][0], channel(vector, lane)])

            return [
                *tile(lambda *at: tirx.BufferStore(sums, tirx.const(0, "float32"), list(at))),
                loop("position", last + 1 - first, lambda each: tile(lambda *at: update(first + each, *at))),
                *tile(finish),
            ]

        return with_buffer("sums", (self._rows, *axes.values()), "local", body)
