"""Samples as plain data: JSON's types plus bytes, with every other type as a tagged dict.

A tag is the value under the key "$". Reading one never imports a module or runs its code.
"""

import collections
import datetime
import decimal
import json
import pathlib
import sys
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from stoker._datasets.arrays import array_type, dtype_name, is_dense, is_simple, raw_bytes
from stoker._datasets.namedtuples import namedtuple_class
from stoker._util.errors import StokerError, warn

TAG = "$"
_DEEPEST = 100  # Writing and reading take several of Python's 1,000 frames for each level.
_Path = tuple[tuple[str, Any], ...]  # The way to a value: each key, after its format.
ARRAYS = ("tensor", "ndarray", "scalar")
_ATOMS = {type(None), bool, int, float, str, bytes}
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "complex": complex,
    "Path": pathlib.Path,
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
}
_TAGS: dict[type, str] = {
    **{kind: tag for tag, kind in {**_SEQUENCES, **_MAPPINGS}.items()},
    **{kind: kind.__name__ for kind in (complex, decimal.Decimal, uuid.UUID)},
    **{kind: kind.__name__ for kind in (datetime.date, datetime.datetime)},
    type(pathlib.Path()): "Path",
}


def _unstorable(path: _Path, what: str) -> StokerError:
    return StokerError(
        f"a pack cannot store {''.join(step.format(key) for step, key in path)}, which is {what}. "
        "Return tensors, arrays, numbers, text, bytes, None or PIL images, in dicts, lists and "
        "tuples."
    )


def to_plain(sample: Any, name: str = "sample") -> Any:
    try:
        return _plain(sample, (("{}", name),))
    except RecursionError:
        raise StokerError(
            f"a pack cannot store {name}: it contains itself, or is nested more than "
            f"{_DEEPEST} levels deep"
        ) from None


def _plain(value: Any, path: _Path) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in (torch.Tensor, torch.nn.Parameter):
        if not is_dense(value):
            raise _unstorable(path, "a sparse, nested, quantized or meta tensor")
        return _array("tensor", dtype_name(value.dtype), value)
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        array = np.asarray(value)  # An empty string gains a width here.
        if not is_simple(array):
            raise _unstorable(path, f"a numpy array of dtype {array.dtype}")
        kind_name = "scalar" if isinstance(value, np.generic) else "ndarray"
        return _array(kind_name, array.dtype.str, array)
    if len(path) > _DEEPEST:
        raise RecursionError
    if kind is list:
        return list(value) if set(map(type, value)) <= _ATOMS else _items(enumerate(value), path)
    if kind is dict and TAG not in value and all(type(key) is str for key in value):
        return dict(zip(value, _items(value.items(), path), strict=True))
    tag = _TAGS.get(kind)
    if tag in _SEQUENCES:
        return {TAG: tag, "items": _items(enumerate(value), path)}
    if tag in _MAPPINGS:
        keys = [_plain(key, path) for key in value]
        return {TAG: tag, "keys": keys, "items": _items(value.items(), path)}
    if tag in _FROM_TEXT:
        return {TAG: tag, "text": str(value)}
    if kind is bytearray:
        return {TAG: "bytearray", "data": bytes(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        items = _items(zip(value._fields, value, strict=True), path, ".{}")
        name = f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"
        return {TAG: "namedtuple", "name": name, "keys": list(value._fields), "items": items}
    if (images := sys.modules.get("PIL.Image")) and isinstance(value, images.Image):
        return _image(value)
    if isinstance(value, Mapping):
        warn(f"pack: a {kind.__name__} is stored as a dict, and comes back as one.")
        return _plain(dict(value), path)
    raise _unstorable(path, f"of type {kind.__module__}.{kind.__qualname__}")


def _items(pairs: Any, path: _Path, step: str = "[{!r}]") -> list[Any]:
    return [_plain(item, (*path, (step, key))) for key, item in pairs]


def _array(tag: str, dtype: str, value: Any) -> dict[str, Any]:
    return {TAG: tag, "dtype": dtype, "shape": list(value.shape), "data": bytes(raw_bytes(value))}


def _image(image: Any) -> dict[str, Any]:
    data = image.tobytes()  # First, since it loads the palette and the info too.
    palette_mode = image.palette.mode if image.palette else None
    info = {
        key: value
        for key, value in image.info.items()
        if set(map(type, value if type(value) is tuple else [value])) <= _ATOMS
    }
    return {
        TAG: "image",
        "mode": image.mode,
        "size": list(image.size),
        "palette": palette_mode and [palette_mode, bytes(image.getpalette(palette_mode) or [])],
        "info": to_plain(info),
        "data": data,
    }


def container(tag: str, name: str, keys: Any) -> Callable[[list[Any]], Any]:
    """A function that makes this kind of container from a list of its items."""
    if tag == "namedtuple":
        kind = namedtuple_class(name, tuple(keys))
        return lambda items: tuple.__new__(kind, items)
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]
        return lambda items: mapping(zip(keys, items, strict=True))
    return list if tag == "list" else _SEQUENCES[tag]


def _restore(node: dict[str, Any], blob: Any) -> Any:
    """The value of a dict whose own items are restored already."""
    tag = node.get(TAG)
    if tag is None:
        return node
    if tag == "bytes":
        return bytes(blob[node["start"] : node["stop"]])
    if tag in ARRAYS:
        return array_type(tag, node["dtype"]).read(node["data"], 0, node["shape"])
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](node["text"])
    if tag == "bytearray":
        return bytearray(node["data"])
    if tag == "image":
        return _restore_image(node)
    return container(tag, node.get("name", ""), node.get("keys"))(node["items"])


def _restore_image(node: dict[str, Any]) -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise StokerError("this pack holds images: pip install pillow") from None
    width, height = node["size"]
    if width * height > 8 * len(node["data"]):
        raise ValueError("an image has more pixels than data")
    image = Image.frombytes(node["mode"], (width, height), node["data"])
    if node["palette"]:
        image.putpalette(node["palette"][1], node["palette"][0])
    image.info.update(node["info"])
    return image


def to_json(plain: Any) -> tuple[bytes, bytearray]:
    """JSON text, and the bytes that it refers to by position."""
    blob = bytearray()

    def refer(data: bytes) -> dict[str, Any]:
        blob.extend(data)
        return {TAG: "bytes", "start": len(blob) - len(data), "stop": len(blob)}

    return json.dumps(plain, default=refer, separators=(",", ":")).encode(), blob


def from_json(text: Any, blob: Any) -> Any:
    """The sample itself, not its plain form."""
    return json.loads(str(text, "utf-8"), object_hook=lambda node: _restore(node, blob))


def as_stored(sample: Any) -> Any:
    """What a pack gives back for this sample."""
    return from_json(*to_json(to_plain(sample)))
