"""Writes interface.tsv, which tells workbench.c what a program takes, returns and needs."""

import ast
import functools
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.common.errors import InputError
from workbench.runtime.calling import IndexRange
from workbench.runtime.manifest import Manifest
from workbench.runtime.ranges import AXIS, MAX_ELEMENTS, Ranges, Size
from workbench.runtime.signature import Signature

FORMAT, MAX_AXES = 1, 16
# Where a CPU says that it has a feature, by Linux's name for it. On x86 that is CPUID's leaf, subleaf and register as
# three digits, a bit, and the registers that the system must save (Intel's manual, volume 2A). On ARM it is the number
# of a HWCAP word, and a bit (Linux's asm/hwcap.h).
_AVX, _AVX512 = 0x06, 0xE6
FEATURE_BITS = {
    **{"avx": (102, 28, _AVX), "fma": (102, 12, _AVX), "f16c": (102, 29, _AVX), "bmi2": (701, 8, 0)},
    **{"avx2": (701, 5, _AVX), "avx_vnni": (710, 4, _AVX), "avx512_bf16": (710, 5, _AVX512)},
    **{f"avx512{name}": (701, bit, _AVX512) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    **{f"avx512{name}": (702, bit, _AVX512) for name, bit in {"vbmi": 1, "_vbmi2": 6, "_vnni": 11}.items()},
    "avx512_fp16": (703, 23, _AVX512),
    **{"atomics": (1, 8), "asimdhp": (1, 10), "asimdrdm": (1, 12), "fcma": (1, 14), "lrcpc": (1, 15), "sha3": (1, 17)},
    **{"asimddp": (1, 20), "sve": (1, 22), "asimdfhm": (1, 23), "sve2": (2, 1), "svebitperm": (2, 4), "i8mm": (2, 13)},
    **{"bf16": (2, 14), "sme": (2, 23), "sme2": (2, 37)},
}
# Python's operators and functions in postfix form, in the few operators that workbench.c has.
_POSTFIX: dict[Any, str] = {
    **{ast.Add: "{0} {1} +", ast.Sub: "{0} {1} -", ast.Mult: "{0} {1} *", ast.Div: "{0} {1} /", ast.Pow: "{0} {1} ^"},
    **{ast.FloorDiv: "{0} {1} / f", ast.Mod: "{0} {0} {1} / f {1} * -", ast.USub: "0 {0} -", ast.Not: "{0} !"},
    **{ast.Lt: "{0} {1} <", ast.Gt: "{1} {0} <", ast.LtE: "{1} {0} < !", ast.GtE: "{0} {1} < !"},
    **{ast.Eq: "{0} {1} =", ast.NotEq: "{0} {1} = !", ast.And: "{0} ! {1} ! M !", ast.Or: "{0} ! {1} ! m !"},
    **{"min": "{0} {1} m", "max": "{0} {1} M", "abs": "{0} 0 {0} - M", "float": "{0}", "sqrt": "{0} 1 2 / ^"},
    **{"floor": "{0} f", "ceil": "0 0 {0} - f -"},
    **dict.fromkeys(("int", "trunc"), "{0} 0 M f 0 {0} - 0 M f -"),
}


def interface_table(manifest: Manifest, signature: Signature, outputs: int, about: Mapping[str, Any]) -> str:
    rows = "\n".join("\t".join(map(_field, row)) for row in _rows(manifest, signature, outputs, about))
    return f"workbench\t{FORMAT}\t{zlib.crc32(rows.encode())}\n{rows}"


def _field(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list | bytes) else re.sub(r"[\t\n\0]", " ", str(value))


def _rows(manifest: Manifest, signature: Signature, outputs: int, about: Mapping[str, Any]) -> Iterator[Sequence[Any]]:
    yield from [("machine", about["machine"]), ("threads", manifest.threads), ("library", about["library"])]
    yield from (("needs", name, *FEATURE_BITS[name]) for name in about["cpu_features"])
    yield from (("file", *item) for item in about["checksums"].items())
    yield from (("weight", *each) for each in manifest.weights)
    yield from (("state", name) for name in manifest.state)
    yield from (("output", name) for name in signature.output_names(outputs))
    for number, (name, spec) in enumerate(zip(signature.names, manifest.inputs, strict=True)):
        if spec is None or len(spec.shape) > MAX_AXES:
            raise InputError(
                f"standalone: input {name!r} must be a tensor of a known rank, which is at most {MAX_AXES}"
            )
        yield "input", name, spec.dtype, [-1 if size is None else size for size in spec.shape]
        if (value := manifest.fixed.get(number)) is not None:
            why = f"the input {name!r} decides a shape or a setting, so it is fixed at its example's value, {value}"
            yield "fixed", number, np.array(value, spec.dtype).tobytes(), why
    for each in manifest.watched:
        if isinstance(each, IndexRange):
            cause = each.refusal or f"an index is out of range; it takes {each.low} to {each.high - 1}"
            yield "watched", each.low, each.high, f"layer {each.layer} refuses these inputs: {cause}"
        else:
            yield "watched", each.input
    for condition, why in _conditions(manifest.ranges, signature.names) if manifest.ranges else ():
        yield "require", postfix(ast.parse(condition, mode="eval").body), why


def _conditions(ranges: Ranges, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield what `Ranges.numbers` tests, as Python expressions over `shapes`, each with its message."""
    numbers = {
        name: f"((shapes[{n}][{axis}] - {x.offset}) // {x.step})" for name, (n, axis, x) in ranges.symbols.items()
    }
    for number, shape in enumerate(ranges.inputs):
        for axis, size in enumerate(shape):
            if isinstance(size, Size):
                given, where = f"shapes[{number}][{axis}]", f"axis {axis} of {names[number]!r}"
                is_within = f"{size.low} <= {given} <= {MAX_ELEMENTS if size.high is None else size.high}"
                yield f"{is_within} and ({given} - {size.offset}) % {size.step} == 0", f"{where} must be {size}"
                first, at, _ = ranges.symbols[size.name]
                if (first, at) != (number, axis):
                    due = f"{numbers[size.name]} * {size.step} + {size.offset}"
                    yield f"{given} == {due}", f"{where} must go with axis {at} of {names[first]!r}"
    for guard in ranges.guards:
        condition = AXIS.sub(lambda found: f"{names[int(found[1])]}.shape[{found[2]}]", guard)
        yield guard, f"the model was traced only for sizes with {condition}"
    for formula in ranges.largest:
        count = re.sub(r"\bs\d+\b", lambda found: numbers[found[0]], formula)
        yield f"{count} <= {MAX_ELEMENTS}", f"these sizes take a tensor past the limit of {MAX_ELEMENTS:,} elements"


def postfix(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=int() | float() as value):
            top, bottom = value.as_integer_ratio()  # C would read a decimal point by the locale
            return str(top) if bottom == 1 else f"{top} 2 {bottom.bit_length() - 1} ^ /"
        case ast.Subscript(value=ast.Subscript(slice=number), slice=axis):
            return f"{postfix(number)} {postfix(axis)} @"
        case ast.IfExp():
            return f"{postfix(node.test)} ! ! {postfix(node.body)} * {postfix(node.test)} ! {postfix(node.orelse)} * +"
        case ast.Compare():
            pairs = zip(node.ops, [node.left, *node.comparators], node.comparators, strict=False)
            return _applied(ast.And, [_applied(type(test), [postfix(a), postfix(b)]) for test, a, b in pairs])
        case ast.BinOp():
            return _applied(type(node.op), [postfix(node.left), postfix(node.right)])
        case ast.UnaryOp():
            return _applied(type(node.op), [postfix(node.operand)])
        case ast.BoolOp():
            return _applied(type(node.op), list(map(postfix, node.values)))
        case ast.Call():
            return _applied(re.sub(r".*[._]", "", ast.unparse(node.func)), list(map(postfix, node.args)))
    return _applied(ast.unparse(node), [])


def _applied(function: Any, operands: list[str]) -> str:
    if function not in _POSTFIX:
        raise InputError(
            f"standalone: a condition on the model's sizes uses {function}, which C cannot test; fix that axis"
        )
    if "{1}" not in (form := _POSTFIX[function]):
        return form.format(*operands)
    return functools.reduce(form.format, operands)
