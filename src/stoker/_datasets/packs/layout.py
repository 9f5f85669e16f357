"""The structure that all the samples of a pack share, which decides its columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from stoker._datasets.arrays import array_type
from stoker._datasets.packs.plain import ARRAYS, TAG

GROUPS = ("dict", "OrderedDict", "namedtuple", "tuple", "list")
_ATOMS = {type(None): "none", bool: "bool", int: "int", float: "float", str: "str", bytes: "bytes"}
_KINDS = {*GROUPS, *ARRAYS, *_ATOMS.values(), "numbers", "image", "any"}
_WIDEST_SEQUENCE = 64
_WIDEST_MAPPING = 2048
_INT64 = range(-(2**63), 2**63)


class SampleLayout(NamedTuple):
    """The type of a sample, or of a part of one."""

    kind: str
    # An array's dtype, a namedtuple's class, or "int" or "float" for a list of numbers.
    name: str = ""
    shape: tuple[int, ...] | None = None  # of an array; None if it varies
    keys: tuple[str | int, ...] = ()
    items: tuple[SampleLayout, ...] = ()


NONE, ANY = SampleLayout("none"), SampleLayout("any")
_SIMPLE = {kind: SampleLayout(name) for kind, name in _ATOMS.items()}


def layout_of(plain: Any) -> SampleLayout:
    kind = type(plain)
    if kind in _SIMPLE:
        fits = plain in _INT64 if kind is int else kind is not str or _is_unicode(plain)
        return _SIMPLE[kind] if fits else ANY
    if kind is list:
        kinds = set(map(type, plain))
        if kinds <= {float} or (kinds == {int} and min(plain) in _INT64 and max(plain) in _INT64):
            return SampleLayout("numbers", _ATOMS[kinds.pop()] if kinds else "")
        return _group("list", "", (), plain)
    tag = plain.get(TAG)
    if tag is None:
        return _group("dict", "", tuple(plain), list(plain.values()))
    if tag in ARRAYS:
        # Arrow's fixed-size lists hold from one to 2**31 - 1 elements.
        fixed = 0 < len(plain["data"]) < 2**31
        return SampleLayout(tag, plain["dtype"], tuple(plain["shape"]) if fixed else None)
    if tag in GROUPS:
        return _group(tag, plain.get("name", ""), tuple(plain.get("keys", ())), plain["items"])
    return SampleLayout("image") if tag == "image" else ANY


def items_of(plain: Any) -> Any:
    """The plain values that a group's items describe, in order."""
    if type(plain) is list:
        return plain
    return plain["items"] if TAG in plain else plain.values()


def _group(kind: str, name: str, keys: tuple[Any, ...], items: list[Any]) -> SampleLayout:
    if not 0 < len(items) <= (_WIDEST_MAPPING if keys else _WIDEST_SEQUENCE):
        return ANY
    if not all(type(key) is int or (type(key) is str and _is_unicode(key)) for key in keys):
        return ANY
    return SampleLayout(kind, name, None, keys, tuple(map(layout_of, items)))


def _is_unicode(text: str) -> bool:
    """False for lone surrogates, which file names can hold and UTF-8 cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def join(first: SampleLayout | None, second: SampleLayout) -> SampleLayout:
    """The narrowest layout that holds the samples of both."""
    if first is None or first == second:
        return second
    if NONE in (first, second):
        other = second if first == NONE else first
        return ANY if other.kind in GROUPS else other
    if first.kind != second.kind:
        return ANY
    if first.kind == "numbers" and not (first.name and second.name):
        return first if first.name else second
    if (first.name, first.keys, len(first.items)) != (second.name, second.keys, len(second.items)):
        return ANY
    return first._replace(shape=None, items=tuple(map(join, first.items, second.items)))


def to_document(layout: SampleLayout) -> dict[str, Any]:
    parts = {**layout._asdict(), "items": list(map(to_document, layout.items))}
    return {name: part for name, part in parts.items() if part or (name, part) == ("shape", ())}


def from_document(document: Any) -> SampleLayout:
    """Raises ValueError, TypeError or KeyError for anything that `to_document` cannot give."""
    kind, shape = document["kind"], document.get("shape")
    layout = SampleLayout(
        kind,
        document.get("name", ""),
        None if shape is None else tuple(shape),
        tuple(document.get("keys", ())),
        tuple(map(from_document, document.get("items", ()))),
    )
    keyed = kind in ("dict", "OrderedDict", "namedtuple")
    if not (
        kind in _KINDS
        and type(layout.name) is str
        and all(type(size) is int and size > 0 for size in shape or ())
        and math.prod(shape or ()) < 2**31
        and all(type(key) in (str, int) for key in layout.keys)
        and len(set(layout.keys)) == len(layout.keys) == (len(layout.items) if keyed else 0)
        and bool(layout.items) == (kind in GROUPS)
        and (kind != "numbers" or layout.name in ("", "int", "float"))
    ):
        raise ValueError(f"a field of kind {kind!r} is not valid")
    if kind in ARRAYS:
        array_type(kind, layout.name)
    return layout
