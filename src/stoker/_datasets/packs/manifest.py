"""A pack's manifest.json: its layout, and the size and checksums of each shard."""

import json
import os
import re
from typing import Any, NamedTuple

import xxhash

from stoker._datasets.packs.layout import SampleLayout, from_document, to_document
from stoker._util.errors import StokerError

NAME = "manifest.json"
FORMAT = "stoker-pack"
SOURCES = "sources.jsonl"
VERSION = 2  # Version 1 had no record of its sources.
CHUNK = 1 << 20
LARGEST = 1 << 28  # bytes; a pack of ten terabytes has a manifest of a third of this
_SHARD_NAME = re.compile(r"shard-\d+(-\d+)?\.arrow", re.ASCII)


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)[8:]


class ShardInfo(NamedTuple):
    """A shard's entry in the manifest."""

    file: str
    rows: int
    bytes: int
    checksums: str  # eight hex digits for each chunk

    @property
    def chunks(self) -> int:
        return -(-self.bytes // CHUNK)


class Manifest(NamedTuple):
    """The contents of a manifest.json."""

    layout: SampleLayout
    shards: tuple[ShardInfo, ...]
    code: str  # a digest of the code of the dataset that was packed
    version: int = VERSION

    @property
    def samples(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    def to_bytes(self) -> Any:
        body = {"samples": self.samples, "code": self.code, "layout": to_document(self.layout)}
        return seal(body | {"shards": [shard._asdict() for shard in self.shards]})


def seal(body: dict[str, Any]) -> bytes:
    document = {"format": FORMAT, "version": VERSION, **body}
    return json.dumps({**document, "checksum": _body_checksum(document)}, indent=1).encode()


def unseal(data: bytes, where: str) -> dict[str, Any]:
    """The document, if it is intact and of a version that this code reads."""
    if len(data) > LARGEST:
        raise StokerError(f"{where} is too large to be the manifest of a pack")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{where} is truncated or corrupt: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StokerError(f"{where} is corrupt, or is not the manifest of a stoker pack")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise StokerError(
            f"{where} has format version {version}, newer than this stoker's {VERSION}: "
            "update your checkout of stoker, and install it again"
        )
    if document.pop("checksum", None) != _body_checksum(document) or version not in (1, VERSION):
        raise StokerError(f"{where} is corrupt: its checksum does not match")
    return document


def _body_checksum(document: dict[str, Any]) -> str:
    return checksum(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def parse(data: bytes, where: str) -> Manifest:
    document = unseal(data, where)
    try:
        shards = tuple(map(parse_shard, document["shards"]))
        layout, code = from_document(document["layout"]), str(document["code"])
        manifest = Manifest(layout, shards, code, document["version"])
        if not document["samples"] == manifest.samples < 2**63:
            raise ValueError("its shards do not add up to its number of samples")
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError) as error:
        raise StokerError(f"{where} is not valid: {error!r}") from None
    return manifest


def parse_shard(document: Any) -> ShardInfo:
    shard = ShardInfo(*(document[name] for name in ShardInfo._fields))
    if not (
        tuple(map(type, shard)) == (str, int, int, str)
        and _SHARD_NAME.fullmatch(shard.file)
        and min(shard.rows, shard.bytes) > 0
        and len(shard.checksums) == 8 * shard.chunks
    ):
        raise ValueError(f"the entry of shard {shard.file!r} is not valid")
    return shard


def draft_folder(path: str) -> str:
    """Where `pack` works until it is done: beside `path`, or inside it if it exists."""
    beside, inside = path + ".partial", os.path.join(path, ".partial")
    return inside if os.path.isdir(path) and not os.path.isdir(beside) else beside


def read_local(folder: str) -> Manifest:
    path = os.path.join(folder, NAME)
    try:
        with open(path, "rb") as file:
            return parse(file.read(min(os.path.getsize(path), LARGEST) + 1), path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.isdir(draft_folder(folder)):
            raise StokerError(
                f"the pack at {folder} is unfinished, so it has no {NAME}: "
                "pack it again to resume where that stopped"
            ) from None
        raise StokerError(f"there is no pack at {folder}: {path} does not exist") from None
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error}") from error
