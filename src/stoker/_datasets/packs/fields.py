"""The fields of a sample, each of which writes its columns and reads a row or a batch back."""

from __future__ import annotations

import array
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from stoker._datasets.arrays import array_type
from stoker._datasets.packs.columns import BatchRows, Cells, Column, ColumnWriter
from stoker._datasets.packs.layout import GROUPS, SampleLayout, items_of
from stoker._datasets.packs.plain import ARRAYS, container, from_json, to_json

_NUMBERS = {"int": ("q", "<i8"), "float": ("d", "<f8"), "": ("q", "<i8")}
_FORMS = {"none": "null", "bool": "bool", "str": "text", "bytes": "binary"}
_DESCRIPTIONS = {"none": "None", "image": "PIL image", "any": "any (as JSON)"}


class Schema:
    """The columns that a layout needs, and the tree of fields that use them."""

    def __init__(self, layout: SampleLayout) -> None:
        self.columns: list[Column] = []
        self._names: set[str] = set()
        self.root = _FIELDS[layout.kind](self, layout, "")

    def add(self, name: str, form: str, element: str = "u1", count: int = 1) -> int:
        while name in self._names:
            name += "_"
        self._names.add(name)
        self.columns.append(Column(name, form, element, count))
        return len(self.columns) - 1


class PackField:
    """A field that is None in every sample, and the base of those that store more."""

    def __init__(self, schema: Schema, layout: SampleLayout, path: str) -> None:
        self.layout, self.name = layout, path or "value"
        self.description = _DESCRIPTIONS.get(layout.kind, layout.kind)
        self.columns = self.declare(schema)
        self.at = self.columns[0]

    def declare(self, schema: Schema) -> list[int]:
        return [schema.add(self.name, _FORMS[self.layout.kind])]

    def encode(self, plain: Any) -> tuple[Any, ...]:
        """The bytes for each of this field's columns."""
        raise ValueError(f"{self.name} holds only None")

    def decode(self, cells: list[Cells], row: int) -> Any:
        return None

    def write(self, plain: Any, writers: list[ColumnWriter]) -> None:
        parts = [None] * len(self.columns) if plain is None else self.encode(plain)
        for at, part in zip(self.columns, parts, strict=True):
            writers[at].add(part)

    def sample(self, cells: list[Cells], row: int) -> Any:
        return self.decode(cells, row) if cells[self.at].has(row) else None

    def batch(self, rows: BatchRows, column: type) -> Any:
        """What the default collate makes of a `column` (list or tuple) of these values."""
        has_nulls = any(cells[self.at].present is not None for cells in rows.shards.values())
        if not has_nulls and (gathered := self.gather(rows, column)) is not None:
            return gathered
        return default_collate(column([self.sample(*place) for place in rows.places()]))

    def gather(self, rows: BatchRows, column: type) -> Any:
        """A quicker way to a batch without nulls, if there is one."""
        return None

    def leaves(self) -> Iterator[PackField]:
        yield self


class BoolField(PackField):
    """A bool, stored as a bit."""

    def encode(self, plain: bool) -> tuple[Any, ...]:
        return (bytes([plain]),)

    def decode(self, cells: list[Cells], row: int) -> bool:
        return bool(cells[self.at].data[row >> 3] >> (row & 7) & 1)


class NumberField(PackField):
    """An int or a float, stored in 64 bits."""

    def declare(self, schema: Schema) -> list[int]:
        code, self._dtype = _NUMBERS[self.layout.kind]
        self._format = struct.Struct(f"<{code}")
        return [schema.add(self.name, "value", self._dtype)]

    def encode(self, plain: float) -> tuple[Any, ...]:
        return (self._format.pack(plain),)

    def decode(self, cells: list[Cells], row: int) -> Any:
        return self._format.unpack_from(cells[self.at].data, 8 * row)[0]

    def gather(self, rows: BatchRows, column: type) -> Any:
        return array_type("scalar", self._dtype).stack(rows.slices(self.at), ())


class TextField(PackField):
    """A str or a bytes value."""

    def encode(self, plain: Any) -> tuple[Any, ...]:
        return (plain.encode() if self.layout.kind == "str" else plain,)

    def decode(self, cells: list[Cells], row: int) -> Any:
        data = cells[self.at].bytes_of(row)
        return str(data, "utf-8") if self.layout.kind == "str" else bytes(data)

    def gather(self, rows: BatchRows, column: type) -> Any:
        parts = rows.slices(self.at)
        if self.layout.kind == "bytes":
            return column(map(bytes, parts))
        # Decoding once is quicker, and right unless a text holds the separator.
        texts = b"\0".join(parts).decode().split("\0")
        return column(texts) if len(texts) == len(parts) else None


class NumberListField(PackField):
    """A list of ints or of floats, of any length."""

    def declare(self, schema: Schema) -> list[int]:
        self.description = f"list of {self.layout.name or 'nothing'}"
        self._code, self._dtype = _NUMBERS[self.layout.name]
        return [schema.add(self.name, "list", self._dtype)]

    def encode(self, plain: list[Any]) -> tuple[Any, ...]:
        return (array.array(self._code, plain).tobytes(),)

    def decode(self, cells: list[Cells], row: int) -> Any:
        return np.frombuffer(cells[self.at].bytes_of(row), self._dtype).tolist()

    def gather(self, rows: BatchRows, column: type) -> Any:
        parts = rows.slices(self.at)
        if len(set(map(len, parts))) > 1 or not parts[0]:
            return None
        # The default collate turns lists inside out: one tensor for each position.
        kind = array_type("scalar", self._dtype)
        table = np.frombuffer(b"".join(parts), self._dtype).reshape(len(parts), -1)
        return [kind.tensor(values.copy()) for values in table.T]


class ArrayField(PackField):
    """A tensor or numpy value. If its shape varies, that has a second column."""

    def declare(self, schema: Schema) -> list[int]:
        kind, dtype, shape = self.layout[:3]
        self._type = array_type(kind, dtype)
        carrier = self._type.carrier
        label = dtype if kind == "tensor" else str(carrier)
        self.description = f"{kind} {label} {'of any shape' if shape is None else list(shape)}"
        is_number = carrier.kind in "iuf" and carrier.isnative and carrier.itemsize <= 8
        element = carrier if is_number else np.dtype("u1")
        if shape is None:
            data = schema.add(self.name, "list", element.str)
            return [data, schema.add(f"{self.name}.shape", "list", "<i8")]
        count = int(np.prod(shape)) * carrier.itemsize // element.itemsize
        form = "value" if not shape and count == 1 else "fixed"
        return [schema.add(self.name, form, element.str, count)]

    def encode(self, plain: dict[str, Any]) -> tuple[Any, ...]:
        if self.layout.shape is None:
            return plain["data"], array.array("q", plain["shape"]).tobytes()
        return (plain["data"],)

    def decode(self, cells: list[Cells], row: int) -> Any:
        shape: Any = self.layout.shape
        if shape is None:
            shape = cells[self.columns[1]].bytes_of(row).cast("q").tolist()
        return self._type.read(cells[self.at].bytes_of(row), 0, shape)

    def gather(self, rows: BatchRows, column: type) -> Any:
        if self.layout.shape is None or not self._type.stacks:
            return None
        return self._type.stack(rows.slices(self.at), self.layout.shape)


class JsonField(PackField):
    """A value stored as JSON, since it has no column type or differs in kind between samples."""

    def declare(self, schema: Schema) -> list[int]:
        return [schema.add(self.name, "text"), schema.add(f"{self.name}.bytes", "binary")]

    def encode(self, plain: Any) -> tuple[Any, ...]:
        return to_json(plain)

    def decode(self, cells: list[Cells], row: int) -> Any:
        return from_json(*(cells[at].bytes_of(row) for at in self.columns))


class GroupField(PackField):
    """A dict, tuple or list, each of whose items is a field."""

    def __init__(self, schema: Schema, layout: SampleLayout, path: str) -> None:
        steps = layout.keys or range(len(layout.items))
        self._fields = [
            _FIELDS[item.kind](schema, item, f"{path}.{step}" if path else str(step))
            for step, item in zip(steps, layout.items, strict=True)
        ]
        self._kind = layout.kind
        self._make = container(layout.kind, layout.name, layout.keys)

    def write(self, plain: Any, writers: list[ColumnWriter]) -> None:
        for field, item in zip(self._fields, items_of(plain), strict=True):
            field.write(item, writers)

    def sample(self, cells: list[Cells], row: int) -> Any:
        return self._make([field.sample(cells, row) for field in self._fields])

    def batch(self, rows: BatchRows, column: type) -> Any:
        # The default collate leaves text in a list under a mapping, and in a tuple elsewhere.
        column = list if self._kind in ("dict", "OrderedDict") else tuple
        items = [field.batch(rows, column) for field in self._fields]
        return items if self._kind == "tuple" else self._make(items)

    def leaves(self) -> Iterator[PackField]:
        for field in self._fields:
            yield from field.leaves()


_FIELDS: dict[str, type[PackField]] = {
    "none": PackField,
    "bool": BoolField,
    "numbers": NumberListField,
    **dict.fromkeys(("int", "float"), NumberField),
    **dict.fromkeys(("str", "bytes"), TextField),
    **dict.fromkeys(("image", "any"), JsonField),
    **dict.fromkeys(ARRAYS, ArrayField),
    **dict.fromkeys(GROUPS, GroupField),
}
