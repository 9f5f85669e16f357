"""The samples that keep the default collate from making a batch."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch.utils.data import default_collate

from stoker._transport.layout import weigh
from stoker._worker.failures import traits_of

_BATCHES_LEARNED = 8
_VOTES_OF_USUAL = 1.5  # It settles a tie, and outweighs two unusual samples beside one.


class Misfits:
    """Most of a batch decides what a sample must look like; earlier batches, if it is close."""

    def __init__(self) -> None:
        self._seen: Counter[Hashable] = Counter()
        self.learning = _BATCHES_LEARNED

    def learn(self, sample: Any) -> None:
        """From one sample of each of the first batches."""
        self.learning -= 1
        self._seen[_form(sample)] += 1

    def find(self, samples: Sequence[Any]) -> dict[int, str]:
        """The reason for each sample that has to go, by its place."""
        reasons = {at: why for at, sample in enumerate(samples) if (why := _why_unfit(sample))}
        forms = {at: _form(sample) for at, sample in enumerate(samples) if at not in reasons}
        if not forms:
            return reasons
        votes: dict[Hashable, float] = dict(Counter(forms.values()))
        for usual, times in self._seen.most_common(1):
            if usual in votes and 2 * times > self._seen.total() > 1:
                votes[usual] += _VOTES_OF_USUAL
        # With nothing else to go by, the smaller sample is the one that lacks something.
        model = max(forms, key=lambda at: (votes[forms[at]], weigh(samples[at])))
        leads = True  # The first sample's keys are asked of all the others.
        for at, form in forms.items():
            pair = [samples[model], samples[at]]
            error = _refusal(pair) or (leads and _refusal(pair[::-1]))
            if error:
                reasons[at] = _difference(dict(form), dict(forms[model])) or error
            else:
                leads = False
        return dict(sorted(reasons.items()))


def _form(sample: Any) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(sorted(traits_of(sample)))
    except Exception:  # A container of the user's own may refuse to be read.
        return ()


def _refusal(samples: list[Any]) -> str | None:
    try:
        default_collate(samples)
    except Exception as error:
        return f"it cannot be collated: {type(error).__name__}: {error!s:.200}"
    return None


def _why_unfit(sample: Any) -> str | None:
    """Why it cannot be collated even on its own."""
    if refusal := _refusal([sample]):
        empty = (f"{path} is None" for path, trait in _form(sample) if trait == "is a NoneType")
        return next(empty, refusal)
    return None


def _difference(own: dict[str, str], usual: dict[str, str]) -> str | None:
    for path, trait in usual.items():
        if (found := own.get(path, "is missing")) != trait:
            return f"{path} {found}, and in the rest of its batch it {trait}"
    return None
