"""The arithmetic of `Buckets`: samples from longest to shortest, cut into spans, dealt in steps."""

import numpy as np

# A sample is sorted as if it were longer by up to this share, so that its neighbours vary.
_JITTER = 0.025
_PIECE = 1 << 20


def by_length(lengths: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """The indices, longest first. No two keys are equal, so every machine's sort agrees."""
    keys = np.empty(len(lengths), np.uint64)
    scale = max(1, (1 << 31) // int(lengths.max()))  # It makes the most of a key's upper half.
    for start in range(0, len(lengths), _PIECE):
        piece = lengths[start : start + _PIECE].astype(np.uint64)
        if rng is not None:
            jittered = piece * (1 + _JITTER * rng.random(len(piece)))
            piece = (jittered * scale).astype(np.uint64)
        indices = np.arange(start, start + len(piece), dtype=np.uint64)
        keys[start : start + _PIECE] = ~piece << np.uint64(32) | indices
    keys.sort()
    return keys.astype(np.uint32)


def batch_sizes(
    lengths: np.ndarray, max_tokens: int, max_samples: int, jitters: bool
) -> np.ndarray:
    """Sizes that cut any order from `by_length` into batches that fit, whatever its jitter."""
    values, counts = np.unique(lengths, return_counts=True)
    # The longest sample that the jitter can put in the place of one of each length.
    bounds = values[np.searchsorted(values, values * (1 + _JITTER * jitters), "right") - 1]
    fitting = np.minimum(max_tokens // bounds[::-1].astype(np.int64), max_samples)
    runs, done = [], 0
    for size, end in zip(fitting.tolist(), np.cumsum(counts[::-1]).tolist(), strict=True):
        if end > done:
            runs.append((size, batches := -((done - end) // size)))
            done += size * batches
    sizes = np.repeat(*np.array(runs).T)
    sizes[-1] -= done - len(lengths)
    return sizes


def steps(spans: np.ndarray, least: int, world: int, rng: np.random.Generator | None) -> np.ndarray:
    """The start and size of each rank's batch in each step. There are `least` batches or more.

    Neighbours, which cost about the same, share a step. To fill the last one, the batches of the
    shortest samples are halved. If all are single samples some repeat, with a negative size.
    """
    wanted = -(-max(least, len(spans)) // world) * world
    while (need := wanted - len(spans)) and (spans[:, 1] > 1).any():
        chosen = np.flatnonzero(spans[:, 1] > 1)[-need:]
        halves = spans[chosen, 1] // 2
        seconds = np.stack([spans[chosen].sum(axis=1) - halves, halves], axis=1)
        spans = np.insert(spans, chosen + 1, seconds, axis=0)
        spans[chosen + np.arange(len(chosen)), 1] -= halves
    if need:
        spans = np.concatenate([spans, np.resize(spans[::-1], (need, 2)) * (1, -1)])
    dealt = spans.reshape(-1, world, 2)
    if rng is None:
        return dealt
    turns = (np.arange(world) + rng.integers(world, size=(len(dealt), 1))) % world
    return np.take_along_axis(dealt, turns[:, :, None], axis=1)[rng.permutation(len(dealt))]
