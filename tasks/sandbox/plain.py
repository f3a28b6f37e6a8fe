"""Plain data as tagged JSON. Reading it builds only the types named here, and runs none of the writer's code."""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

# For each type: how a value comes apart, and how it is rebuilt. A subclass crosses as its nearest base in this table.
TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (lambda value: [hex(value)], lambda parts: int(parts[0], 16)),  # Decimal text has a limit of 4,300 digits.
    float: (lambda value: [float(value)], lambda parts: float(parts[0])),
    str: (lambda value: [str.__str__(value)], lambda parts: str(parts[0])),
    bytes: (lambda value: [value.hex()], lambda parts: bytes.fromhex(*parts)),
    bytearray: (lambda value: [value.hex()], lambda parts: bytearray.fromhex(*parts)),
    complex: (lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    Decimal: (lambda value: [str(value)], lambda parts: Decimal(*parts)),
    Fraction: (Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    **{kind: (iter, kind) for kind in (list, tuple, set, frozenset, deque)},
    dict: (dict.items, dict),
    OrderedDict: (OrderedDict.items, OrderedDict),
    Counter: (dict.items, lambda parts: Counter(dict(parts))),
}
BUILDERS = {kind.__name__: build for kind, (_, build) in TYPES.items()}
CLASSES = {kind.__name__: kind for kind in (*TYPES, bool)}  # These are data too, as in `keep_only(values, int)`.


def dumps(value: object, refer: Callable[[Any], int]) -> bytes:
    """`refer` numbers each object that is not plain data."""

    def encode(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
            return value
        if kind is type and value in CLASSES.values():
            return ["class", value.__name__]
        for base in kind.__mro__:
            if base in TYPES:
                return [base.__name__, *map(encode, TYPES[base][0](value))]
        return ["object", refer(value)]

    return json.dumps(encode(value), ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


def loads(data: bytes, resolve: Callable[[int], object]) -> Any:
    """`resolve` gives what stands for a numbered object."""

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *parts = node
        if tag == "object":
            return resolve(int(parts[0]))
        return CLASSES[parts[0]] if tag == "class" else BUILDERS[tag](list(map(decode, parts)))

    return decode(json.loads(data.decode(errors="surrogatepass")))
