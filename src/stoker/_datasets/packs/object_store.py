"""A folder in object storage, reached through fsspec, with retries."""

import errno
import os
import random
import time
import urllib.parse
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from stoker._datasets.packs import manifest
from stoker._util.errors import StokerError

PAUSES = (0.2, 0.4, 0.8, 1.6, 3.2)
_PATIENCE = 60  # seconds of failing after which no further attempt begins; clients retry too
_jitter = random.SystemRandom()  # The global generator is the user's.


def locate(path_or_url: str | os.PathLike[str]) -> tuple[str, bool]:
    """An absolute path or a URL, and whether it is the latter."""
    text = os.fsdecode(path_or_url)
    if not text:
        raise StokerError("the path of a pack cannot be empty")
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"), errors="surrogateescape")
    text = text.removesuffix("/" + manifest.NAME)
    if "://" in text:
        return text.rstrip("/"), True
    return os.path.abspath(os.path.expanduser(text)), False


class ObjectStore:
    """The folder at a URL that holds a pack."""

    def __init__(self, url: str, options: dict[str, Any] | None = None) -> None:
        self.url, self._options = url, options or {}
        # By process: a client does not survive a fork, and must not be closed by the child.
        self._clients: dict[int, tuple[Any, str]] = {}

    def where(self, name: str) -> str:
        return f"{self.url}/{name}"

    def has(self, name: str) -> bool:
        try:
            self._attempt(name, lambda client, path: client.info(path))
        except StokerError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return False
            raise
        return True

    def read_manifest(self) -> manifest.Manifest:
        data = self._attempt(manifest.NAME, lambda client, path: client.cat_file(path))
        return manifest.parse(data, self.where(manifest.NAME))

    def download(self, name: str, target: str, check: Callable[[], None]) -> None:
        def fetch(client: Any, path: str) -> None:
            client.get_file(path, target)
            check()

        self._attempt(name, fetch)

    def upload(self, source: str, name: str) -> None:
        def put(client: Any, path: str) -> None:
            if not client.async_impl:  # Folders are real on such a system, sftp for one.
                client.makedirs(path.rpartition("/")[0], exist_ok=True)
            client.put_file(source, path)

        self._attempt(name, put)

    def _attempt(self, name: str, action: Callable[[Any, str], Any]) -> Any:
        client, root = self._client()
        deadline = time.monotonic() + _PATIENCE
        for pause in (*PAUSES, None):
            try:
                return action(client, f"{root}/{name}")
            except Exception as error:  # Each client library has errors of its own.
                if pause is None or _is_final(error) or time.monotonic() > deadline:
                    if isinstance(error, StokerError):
                        raise
                    missing = isinstance(error, FileNotFoundError)
                    problem = "does not exist" if missing else f"cannot be reached: {error!r}"
                    raise StokerError(f"{self.where(name)} {problem}") from error
                time.sleep(pause * _jitter.uniform(0.5, 1.5))

    def _client(self) -> tuple[Any, str]:
        if os.getpid() not in self._clients:
            try:
                from fsspec.core import url_to_fs

                client = url_to_fs(self.url, **{**self._options, "skip_instance_cache": True})
            except ImportError as error:
                hint = ": pip install s3fs" if self.url.startswith("s3") else ""
                raise StokerError(f"{self.url} needs another package ({error}){hint}") from error
            except ValueError as error:
                raise StokerError(f"cannot open {self.url}: {error}") from error
            self._clients.setdefault(os.getpid(), client)
        return self._clients[os.getpid()]

    def __reduce__(self) -> Any:
        return ObjectStore, (self.url,)

    def _stoker_reduce_for_cluster(self) -> Any:
        """Settings in `fsspec.config.conf` may be secrets, so only workers get them."""
        from fsspec.config import conf

        return ObjectStore, (self.url, conf.get(self.url.partition(":")[0], self._options))


def _is_final(error: Exception) -> bool:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG)
    return full or isinstance(error, FileNotFoundError | PermissionError | ImportError)


ForkingPickler.register(ObjectStore, ObjectStore._stoker_reduce_for_cluster)
