"""The streams that are known to split themselves among any number of workers.

Each is of an exact type, with the library's own code. Nothing is known of any other stream: it may
ignore its workers, or be written for exactly the number that its script gives it.
"""

import math
import sys
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset

from stoker._inspect.libraries import is_installed, is_own
from stoker._sampling.samplers import rank_and_world
from stoker._sampling.stream import IndexedStream, Stream
from stoker._sampling.stream_mix import StreamMix

_HUB = "datasets.iterable_dataset"
_HUB_SOURCES = "ExamplesIterable", "ArrowExamplesIterable"
# Left out: take, skip and interleave, whose samples depend on the number of workers, and columns
# that are joined side by side, which every worker reads whole.
_HUB_STEPS = (
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
    *("RebatchedArrowExamplesIterable", "SelectColumnsIterable", "RepeatExamplesIterable"),
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
)


def most_workers(dataset: Any) -> float:
    """Up to how many workers are known to give the same samples between them. 0 if unknown."""
    kind = type(dataset)
    if not isinstance(dataset, IterableDataset) or kind in (Stream, IndexedStream):
        return math.inf
    if kind is StreamMix:
        return min(map(most_workers, dataset._stoker_sources))  # type: ignore[attr-defined]
    if kind is ChainDataset and type(parts := vars(dataset)["datasets"]) in (list, tuple):
        return min(map(most_workers, parts), default=0)
    if _is(dataset, _HUB, "IterableDataset"):
        return _hub_shards(dataset)
    if _is(dataset, "webdataset", "WebDataset", "DataPipeline"):
        return _tar_shards(dataset)
    return 0


def _is(value: Any, module: str, *names: str) -> bool:
    kinds = (getattr(sys.modules.get(module), name, None) for name in names)
    return type(value) in kinds and is_installed(module) and is_own(type(value).__iter__)


def _hub_shards(stream: Any) -> int:
    """A Hugging Face stream gives each worker some of its shards."""
    world = stream._distributed.world_size if stream._distributed else 1
    is_resumed = getattr(stream, "_starting_state_dict", None)  # That is one reader's position.
    if is_resumed or not _hub_splits(stream._ex_iterable):
        return 0
    shards, rest = divmod(getattr(stream._ex_iterable, "num_shards", 0), world)
    return 0 if rest else shards  # With a rest, ranks take turns at each worker's samples.


def _hub_splits(step: Any) -> bool:
    if not _is(step, _HUB, *_HUB_STEPS):
        return _is(step, _HUB, *_HUB_SOURCES)
    own = vars(step)
    if own.get("with_indices") or own.get("drop_last_batch"):  # Each worker counts for itself.
        return False
    return all(map(_hub_splits, own.get("ex_iterables") or [step.ex_iterable]))


def _tar_shards(stream: Any) -> int:
    """A WebDataset splits a fixed list of shards, and raises in a worker that gets none."""
    library = sys.modules["webdataset"]
    source, *stages = stream.pipeline or [None]
    while stages and stages[0] in (library.single_node_only, library.split_by_node):
        del stages[0]
    if (
        not _is(source, "webdataset", "SimpleShardList")
        or stream.nsamples > 0  # `with_epoch` sets the length for each worker.
        or stages[:1] != [library.split_by_worker]
        or library.split_by_worker in stages[1:]
        or not is_own(library.split_by_worker)
    ):
        return 0
    # Any other stage, such as `slice`, may count or split in a way of its own.
    functions = [stage.f if type(stage).__name__ == "FilterFunction" else stage for stage in stages]
    if not all(str(getattr(one, "__module__", "")).startswith("webdataset.") for one in functions):
        return 0
    if any(vars(stage).get("kw", {}).get("partial") is False for stage in stages):
        return 0  # Each worker drops a short batch of its own.
    return len(source.urls) // rank_and_world()[1]
