"""An estimate of the bytes behind each path from a dataset, and of the path that grew."""

import mmap
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stoker._inspect.objects import attributes, is_a, package_of
from stoker._inspect.user_code import is_users_module
from stoker._inspect.walk import ANY, Path, walk

_BUDGET = 30_000
_SHARE = 256
_BUILT_IN = (bytes, bytearray, str, list, tuple, dict, set, frozenset, int)
_POSITION = re.compile(r"\[\d+\]")


class Owner(NamedTuple):
    """Where growth is held: the path that gained most, and the gain over all paths."""

    path: Path
    grown: int

    @property
    def name(self) -> str:
        return "".join(self.path)


def payload(value: Any) -> tuple[int, int]:
    """Return an identity and the size of the memory that an object keeps alive by itself.

    Views of one buffer have one identity. Mapped files and devices' memory count for nothing.
    """
    try:
        return _payload(value)
    except Exception:  # Sparse, meta and half-built objects have no size to give.
        return id(value), 0


def _payload(value: Any) -> tuple[int, int]:
    kind = type(value)
    for base in _BUILT_IN:
        if issubclass(kind, base):
            return id(value), base.__sizeof__(value) + 16  # type: ignore[arg-type]
    if is_a(value, "torch", "Tensor"):
        tensor = sys.modules["torch"].Tensor
        storage = tensor.untyped_storage(value)
        if storage.device.type != "cpu" or getattr(storage, "filename", None):
            return id(value), 400
        return storage.data_ptr(), storage.nbytes() + 400
    if is_a(value, "numpy", "ndarray"):
        array = sys.modules["numpy"].ndarray
        while is_a(base := array.base.__get__(value), "numpy", "ndarray"):
            value = base
        mapped = issubclass(type(base), mmap.mmap)
        return id(value if base is None else base), 128 + array.nbytes.__get__(value) * (not mapped)
    if is_a(value, "PIL.Image", "Image"):
        fields = attributes(value)
        pixels = fields.get("_im", fields.get("im"))  # None until the file is decoded.
        if pixels is None:
            return id(value), 1000
        depth = 1 if pixels.mode in ("1", "L", "P") else 2 if ";16" in pixels.mode else 4
        return id(pixels), pixels.size[0] * pixels.size[1] * depth + 1000
    package = package_of(kind)
    if package == "pandas" and "_mgr" in attributes(value):
        return id(value), 1500 + sum(block.values.nbytes for block in value._mgr.blocks)
    if package == "pyarrow":
        return id(value), value.nbytes
    if package == "polars":
        return id(value), value.estimated_size()
    if package in ("_io", "array", "collections"):
        return id(value), sys.getsizeof(value)
    return id(value), object.__sizeof__(value) + 16 + 64 * bool(attributes(value))


class Footprint:
    """The bytes and the number of objects at each path, at one moment."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        others: Mapping[str, Any] | None = None,
        keys: Sequence[Any] = (),
    ) -> None:
        self.bytes: defaultdict[Path, float] = defaultdict(float)
        self.counts: defaultdict[Path, float] = defaultdict(float)
        nodes = list(
            walk(roots, budget=_BUDGET, share=_SHARE, atoms=True, others=others, keys=keys)
        )
        sizes = [payload(node.value) for node in nodes]
        users = Counter(identity for identity, _ in sizes)
        for node, (identity, size) in zip(nodes, sizes, strict=True):
            sharers = users[identity]
            self.bytes[node.path] += size * node.weight if sharers == 1 else size / sharers
            self.counts[node.path] += node.weight

    def growth_since(self, earlier: "Footprint") -> Owner:
        """Follow the largest gain from the roots to the place where new objects appear."""
        gains = {
            path: self.bytes.get(path, 0) - earlier.bytes.get(path, 0)
            for path in (*self.bytes, *earlier.bytes)
        }
        total = int(sum(gains.values()))
        path: Path = ()
        while gains:
            steps: defaultdict[str, float] = defaultdict(float)
            for longer, gain in gains.items():
                steps[longer[len(path)] if len(longer) > len(path) else ""] += gain
            step = max(steps, key=steps.__getitem__)
            if not step:
                break
            path = (*path, step)
            gains = {key: gain for key, gain in gains.items() if key[: len(path)] == path}
            before = earlier.counts.get(path, 0)
            if self.counts.get(path, 0) > before * 1.02 and (step == ANY or before):
                break
            if not before and steps[step] < sum(steps.values()) / 2:
                path = (*path[:-1], ANY)  # One of many new entries: their container is the owner.
                break
        return Owner(_trimmed(path), total)

    def loaded_rows(self, sampled: "Footprint", loads: int) -> Owner:
        """Compare the rows that were just loaded with a sample of all rows.

        Of a million rows too few have been loaded for any sample to meet one.
        """
        gains = {
            path: size / self.counts[path] * min(loads, self.counts[path])
            for path, size in self.bytes.items()
            if ANY in path and sampled.bytes.get(path, 0) < size / 20
        }
        path = max(gains, key=gains.__getitem__, default=())
        return Owner(_trimmed(path), int(sum(gains.values())))


def user_globals() -> dict[str, Any]:
    """Return the containers among the globals of the user's modules."""
    found = {}
    for name, module in list(sys.modules.items()):
        scope = attributes(module) if is_users_module(name) else {}
        prefix = "" if name in ("__main__", "__mp_main__") else f"{name}."
        for key, value in list(scope.items()):
            if not key.startswith("__") and not callable(value):
                found[prefix + key] = value
    return found


def _trimmed(path: Path) -> Path:
    while len(path) > 1 and (path[-1] == ANY or _POSITION.fullmatch(path[-1])):
        path = path[:-1]
    return path
