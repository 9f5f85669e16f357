"""The checks of whether a pack, or an unfinished one, still holds a dataset's samples."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stoker._datasets.fingerprint.code_digest import is_same_code, unproven
from stoker._datasets.fingerprint.opened_files import stamp_of
from stoker._datasets.fingerprint.probe import first_difference, probe, spread
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._datasets.fingerprint.sources import kept_lines
from stoker._datasets.keys import is_stream
from stoker._datasets.packs.draft import Draft, samples_in
from stoker._datasets.packs.manifest import SOURCES
from stoker._datasets.packs.packed import Packed
from stoker._datasets.packs.plain import as_stored
from stoker._datasets.packs.reading import ProgressBar, Reading, whole_stream
from stoker._system.places import scratch_folder
from stoker._util.errors import StokerError, warn

_Stored = Callable[[int], Any]


def existing(reading: Reading, place: str) -> Packed:
    """The pack at `place`, if it is what packing the dataset would give."""
    dataset, packed = reading.dataset, Packed(place)
    if not is_stream(dataset) and len(dataset) != len(packed):
        difference = f"it has {len(packed):,} samples, not {len(dataset):,}"
    elif (same_code := is_same_code(packed._manifest.code, dataset)) is False:
        difference = "other code made it"
    else:
        probed = _probed(reading, len(packed), packed.__getitem__, not same_code)
        with _sources_of(packed) as path:
            is_first = packed._manifest.version == 1 and not os.path.exists(path)
            difference = _changed(reading, len(packed), packed.__getitem__, path, is_first, probed)
        if not (difference or same_code) and len(compared := spread(len(packed))) < len(packed):
            warn(unproven(f"The pack at {place}", len(compared)))
    if difference:
        raise StokerError(
            f"{place} holds the pack of another dataset ({difference}): "
            "remove it or choose another path"
        )
    return packed


def can_resume(draft: Draft, reading: Reading, length: int | None) -> bool:
    if not draft.samples or length is None:  # A stream may not repeat its order.
        return False
    same_code = is_same_code(draft.about["code"], reading.dataset)
    if draft.about["length"] != length:
        difference = "its length differs"
    else:
        probed = _probed(reading, draft.samples, draft.sample, same_code is None)
        if same_code is False and not probed:
            raise StokerError(
                f"the dataset's code has changed since the first {draft.samples:,} samples in "
                f"{draft.folder} were read: remove that folder to start anew, or restore the code"
            )
        is_first = draft.version == 1
        difference = _changed(reading, draft.samples, draft.sample, draft.sources, is_first, probed)
    if difference:
        warn(f"pack: {draft.folder} was left by another dataset ({difference}). Starting anew.")
    return not difference


def _probed(reading: Reading, count: int, stored: _Stored, many: bool) -> str:
    """How the first `count` samples differ from the stored ones, going by a few or by `many`."""
    dataset, survey = reading.dataset, reading.survey
    if is_stream(dataset):
        with survey.watching(-1), whole_stream(dataset) as samples:
            first = itertools.islice(samples, len(spread(count)) if many else min(count, 8))
            digests = {index: sample_digest(as_stored(one)) for index, one in enumerate(first)}
        survey.settle(dataset)
    else:
        findings = probe(dataset, count, as_stored, survey)
        digests = findings.digests
        if many and not findings.randomness:
            index = first_difference(dataset, spread(count), as_stored, stored)
            if index is not None:
                return f"sample {index} differs"
    changed = [index for index, digest in digests.items() if sample_digest(stored(index)) != digest]
    return f"sample {changed[0]} differs" if changed else ""


def _changed(
    reading: Reading, count: int, stored: _Stored, path: str, is_first: bool, probed: str
) -> str:
    """What has changed the samples, by the record at `path`. If nothing has, that is renewed.

    A change may have no bearing on them, as when files were copied, so they are compared.
    """
    survey = reading.survey
    if is_first:
        lines: Any = survey.adopted()
    elif (changes := survey.changes(path)).reason:
        indices = range(count) if changes.indices is None else changes.indices
        indices = [index for index in indices if index < count] if changes.indices else indices
        fresh: list[bytes] = []
        if probed := probed or _compared(reading, indices, stored, fresh):
            return f"{changes.reason}, and {probed}"
        lines = itertools.chain(kept_lines(path, changes), fresh)
    else:
        return probed
    if not probed:
        with contextlib.suppress(OSError):  # Then the next run compares them again.
            survey.save(path, lines)
    return probed


def _compared(reading: Reading, indices: Sequence[int], stored: _Stored, lines: list[bytes]) -> str:
    """Read samples again, up to the first that differs, and add the lines of their sources."""
    left = iter(indices)
    bar = ProgressBar(desc="check", total=len(indices), unit=" samples", delay=1)
    with bar, contextlib.closing(reading.frames(indices)) as source:
        while True:
            try:
                frame, more = next(source)
            except StopIteration:
                return "" if next(left, None) is None else "it has fewer samples"
            except Exception as error:
                return f"reading it raises {type(error).__name__}"
            lines.append(more)
            for sample in samples_in(frame):
                if (index := next(left, None)) is None:
                    return "it has more samples"
                if sample_digest(sample) != sample_digest(stored(index)):
                    return f"sample {index} differs"
                bar.update()


@contextlib.contextmanager
def _sources_of(packed: Packed) -> Iterator[str]:
    """A local path for the pack's record. What is written there reaches the pack, if it can."""
    if (store := packed._store) is None:
        yield os.path.join(packed._place, SOURCES)
        return
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        path = os.path.join(folder, SOURCES)
        if store.has(SOURCES):
            store.download(SOURCES, path, lambda: None)
        before = stamp_of(path)
        yield path
        if stamp_of(path) != before:
            with contextlib.suppress(StokerError):
                store.upload(path, SOURCES)
