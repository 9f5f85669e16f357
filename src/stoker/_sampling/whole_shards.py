"""Running a Stream's `read` as if nobody else were reading.

The shard has been dealt to this reader already. A stream inside `read` that split itself by worker
or by rank would split it a second time, and so lose most of it.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from stoker._launch.hooks import after_import
from stoker._sampling.reader import Reader, announced, for_process, nested_reader
from stoker._util.patching import attribute_set, wrap
from stoker._util.torch_private import make_worker_info, publish_worker_info


def alone(pairs: Iterator[tuple[int, Any]], reader: Reader) -> Iterator[tuple[int, Any]]:
    """`pairs`, each of which is made by worker 0 of 1 on rank 0 of 1."""
    _adapt_libraries()
    nested = Reader(epoch=reader.epoch, is_dealt=reader.world > 1 or reader.is_dealt)
    info = get_worker_info()
    only = info and make_worker_info(0, 1, info.seed, info.dataset)
    scope: Any = announced if info is None else for_process  # `read` may start threads.
    outer, scope.nested, is_inside = scope.nested, nested, True
    publish_worker_info(only)
    try:
        for pair in pairs:  # This runs for every sample, so it is spelled out.
            scope.nested, is_inside = outer, False
            if info is not None:
                publish_worker_info(info)
            yield pair
            is_inside, scope.nested = True, nested
            if info is not None:
                publish_worker_info(only)
    finally:
        if is_inside:
            scope.nested = outer
            publish_worker_info(info)


@functools.cache
def _adapt_libraries() -> None:
    """These two keep the rank where it cannot be hidden from them."""

    def webdataset() -> None:
        wrap(sys.modules["webdataset.utils"], "pytorch_worker_info", _webdataset_place)

    def hugging_face() -> None:
        owner = sys.modules["datasets.iterable_dataset"].IterableDataset
        wrap(owner, "_prepare_ex_iterable_for_iteration", _unsplit_by_node)

    after_import("webdataset.utils", webdataset)
    after_import("datasets.iterable_dataset", hugging_face)


def _webdataset_place(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    reader = nested_reader()
    return original(*arguments, **options) if reader is None else reader[:4]


def _unsplit_by_node(prepare: Callable[..., Any], dataset: Any, *rest: Any, **options: Any) -> Any:
    if (reader := nested_reader()) is None or not reader.is_dealt:
        return prepare(dataset, *rest, **options)
    with attribute_set(dataset, "_distributed", None):
        return prepare(dataset, *rest, **options)
