"""`stoker pack` and `stoker info`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stoker._cli.arguments import threads, workers
from stoker._util.errors import StokerError
from stoker._util.sizes import format_bytes

if TYPE_CHECKING:
    from stoker._datasets.packs.manifest import Manifest, ShardInfo
    from stoker._datasets.packs.object_store import ObjectStore


def pack_main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stoker pack",
        description="Turn a dataset into a few large shards. Run it again to resume.",
    )
    parser.add_argument(
        "source",
        metavar="MODULE:FACTORY",
        help="a module or .py file, and in it a dataset, or a function or class that makes one",
    )
    parser.add_argument("path", metavar="PATH", help="a new folder, or a URL")
    parser.add_argument(
        "--workers", "--num-workers", type=workers, default="auto", help="default: auto"
    )
    parser.add_argument("--threads", type=threads, default=1, help="reads at a time in a worker")
    options = parser.parse_args(arguments)
    dataset = _dataset(options.source)

    from stoker._datasets.packs.packing import pack

    packed = pack(dataset, options.path, num_workers=options.workers, threads=options.threads)
    print(f"{_printable(options.path)}: {_summary(packed._manifest)}")
    return 0


def _dataset(source: str) -> Any:
    name, _, factory = source.rpartition(":")
    if not name or not factory or (name.startswith(".") and not name.endswith(".py")):
        raise StokerError(f"expected MODULE:FACTORY, such as data:make_dataset, not {source!r}")
    folder = os.getcwd()
    if name.endswith(".py"):
        if not os.path.isfile(name):
            raise StokerError(f"{name} does not exist")
        sys.path.insert(0, folder)
        folder, name = os.path.split(os.path.abspath(name).removesuffix(".py"))
    sys.path.insert(0, folder)
    try:
        found: Any = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise StokerError(f"there is no module {name!r} in {folder} or installed") from None
    for part in factory.split("."):
        if not hasattr(found, part):
            raise StokerError(f"{name} has no {factory!r}")
        found = getattr(found, part)
    is_dataset = hasattr(type(found), "__getitem__") or hasattr(type(found), "__iter__")
    return found() if callable(found) and not is_dataset else found


def info_main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stoker info", description="Describe a pack, and verify the checksum of every byte."
    )
    parser.add_argument("path", metavar="PATH", help="the folder or URL of a pack")
    options = parser.parse_args(arguments)

    from stoker._datasets.packs.fields import Schema
    from stoker._datasets.packs.manifest import read_local
    from stoker._datasets.packs.object_store import ObjectStore, locate

    place, is_url = locate(options.path)
    store = ObjectStore(place) if is_url else None
    manifest = store.read_manifest() if store else read_local(place)
    print(f"{_printable(place)}: {_summary(manifest)}, format version {manifest.version}")
    if manifest.samples:
        print(f"\nschema of a sample ({manifest.layout.kind}):")
        fields = Schema(manifest.layout).root.leaves()
        rows = [(_printable(field.name), field.description) for field in fields]
        width = max(len(name) for name, _ in rows)
        print("\n".join(f"  {name:<{width}}  {description}" for name, description in rows))
        print("\nshards:")
    problems = []
    for shard in manifest.shards:
        try:
            _verify(shard, place, store)
            verdict = "ok"
        except StokerError as error:
            verdict = "DAMAGED"
            problems.append(str(error))
        size = format_bytes(shard.bytes)
        print(f"  {shard.file}  {shard.rows:>10,} samples  {size:>7}  {verdict}", flush=True)
    if problems:
        raise StokerError("\n".join(problems))
    print("\nall checksums verified")
    return 0


def _verify(shard: ShardInfo, place: str, store: ObjectStore | None) -> None:
    from stoker._datasets.packs.shard import verify
    from stoker._system.places import scratch_folder

    if store is None:
        verify(path := os.path.join(place, shard.file), shard, path)
        return
    # Not through the download cache: the question is what the store holds now.
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        path = os.path.join(folder, shard.file)
        store.download(shard.file, path, lambda: None)
        verify(path, shard, store.where(shard.file))


def _summary(manifest: Manifest) -> str:
    count = len(manifest.shards)
    shards = f"{count:,} shard{'' if count == 1 else 's'}"
    return f"{manifest.samples} samples, {format_bytes(manifest.bytes)} in {shards}"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
