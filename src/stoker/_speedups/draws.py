"""The draws of `RandomResizedCrop`: the same values from the same generator, in fewer calls."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from stoker._speedups import scope
from stoker._speedups.paths import FastPath
from stoker._speedups.torch_state import calls_are_redirected

Crop = tuple[int, int, int, int]  # Top, left, height and width.
Ranges = tuple[
    Any, Any, Any
]  # Of the share of the area, the ratio of the sides, and its logarithm.
_ATTEMPTS = 10
_RANDOM_FUNCTIONS = ("rand", "randint", "randn", "randperm", "random_", "uniform_", "normal_")
# Shapes on which few attempts fail, and all do.
_TEST_SIZES = ((500, 375), (33, 47), (2, 900), (900, 2))


class _Cells(threading.local):
    """Tensors of one element to draw into, and views by which to read them."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")
        self.views = self.real.numpy().data, self.whole.numpy().data


_cells = _Cells()


@functools.lru_cache(maxsize=64)
def _logarithms(ratio: tuple[float, float]) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _draw(size: tuple[int, int], ranges: Ranges, generator: torch.Generator | None) -> Crop:
    (width, height), (scale, ratio, logarithms), cells = size, ranges, _cells
    real, (real_value, whole_value) = cells.real, cells.views
    for _ in range(_ATTEMPTS):
        real.uniform_(*scale, generator=generator)
        area = width * height * real_value[0]
        real.uniform_(*logarithms, generator=generator).exp_()
        across, down = (
            round(math.sqrt(area * real_value[0])),
            round(math.sqrt(area / real_value[0])),
        )
        if 0 < across <= width and 0 < down <= height:
            cells.whole.random_(0, height - down + 1, generator=generator)
            top = whole_value[0]
            cells.whole.random_(0, width - across + 1, generator=generator)
            return top, whole_value[0], down, across
    across, down = size  # The centre, with the nearest ratio that is allowed.
    if width / height < ratio[0]:
        down = round(width / ratio[0])
    elif width / height > ratio[1]:
        across = round(height * ratio[1])
    return (height - down) // 2, (width - across) // 2, down, across


class _DrawingFrom(TorchFunctionMode):
    """Within it, this thread draws from a generator of its own."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = getattr(func, "__name__", "") in _RANDOM_FUNCTIONS
        return func(
            *args, **(kwargs or {}), **({"generator": self._generator} if is_random else {})
        )


def _agrees(library: Callable[[Any], Crop], size: tuple[int, int], ranges: Ranges) -> bool:
    """Compare both ways from the global generator's state, which stays as it is."""
    state = torch.default_generator.get_state()
    ours, theirs = torch.Generator().set_state(state), torch.Generator().set_state(state)
    with scope.libraries_alone(), _DrawingFrom(theirs):
        expected = library(Image.new("1", size, None))
    return _draw(size, ranges, ours) == expected and ours.get_state().equal(theirs.get_state())


class RandomCrops:
    """The fast path for one version of the transform."""

    def __init__(self) -> None:
        self._path = FastPath("random crop", "torchvision")
        self._tested: set[Any] = set()

    def draw(
        self,
        image: Any,
        scale: Any,
        ratio: Any,
        library: Callable[[Any], Crop],
        logarithms: Any = None,
    ) -> Any:
        """What `library` would give for this image, or NotImplemented."""
        if not isinstance(image, Image.Image) or not (_is_range(scale) and _is_range(ratio)):
            return NotImplemented
        size, scale, ratio = image.size, tuple(scale), tuple(ratio)
        if not (min(size) and ratio[0]) or torch.get_default_dtype() is not torch.float32:
            return NotImplemented
        if calls_are_redirected() or not self._path.is_on():
            return NotImplemented
        sizes = [size] if self._path.is_due() else []
        ranges = scale, ratio, tuple(logarithms or _logarithms(ratio))
        if ranges not in self._tested:
            if (
                len(self._tested) >= 64
            ):  # Ranges that change all the time are not worth a test each.
                return NotImplemented
            sizes += _TEST_SIZES
        if not all(_agrees(library, each, ranges) for each in sizes):
            self._path.switch_off()
            return NotImplemented
        self._tested.add(ranges)
        scope.take(self._path.name)
        return _draw(size, ranges, None)


def _is_range(pair: Any) -> bool:
    if type(pair) not in (tuple, list) or len(pair) != 2:
        return False
    low, high = pair
    return type(low) in (int, float) and type(high) in (int, float) and 0 <= low <= high < 1e6
