"""The image processors of transformers: resized, cropped and normalised straight from a plan.

That serves each one which keeps the steps of its base class, as CLIP's, SigLIP's and ViT's do, and
Qwen2-VL's. For any other, only the first step is quicker.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import image_processing_backends as backends
from transformers import image_processing_utils

from stoker._native import native
from stoker._speedups.libraries.pillow import rendering, tensors
from stoker._speedups.libraries.pillow.images import are_numbers, can_defer, cropped, plan_or_copy
from stoker._speedups.libraries.torch import resize
from stoker._speedups.libraries.torch.state import calls_are_redirected
from stoker._speedups.libraries.torchvision.steps import kernels
from stoker._speedups.pixels.plans import Box, Cropped, Plan, Size
from stoker._speedups.pixels.tables import LookupTable
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath, are_same
from stoker._speedups.runtime.watches import Calls, CodeWatch, has_own_methods

_QWEN = "transformers.models.qwen2_vl.image_processing_qwen2_vl"
_STEPS = (
    *("_prepare_image_like_inputs", "_prepare_images_structure", "fetch_images", "process_image"),
    *(
        "_preprocess",
        "resize",
        "center_crop",
        "rescale_and_normalize",
        "rescale",
        "normalize",
        "patchify",
    ),
)
_SCALING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_MODES: dict[Any, str] = {
    None: "bilinear",
    **{number: name for name, number in resize.FILTERS.items()},
}
_INSIDE = ("transformers.image_", _QWEN, "PIL.", "torchvision.")
_DOWNLOADERS = ("load_image", "load_image_as_tensor")

PROCESSOR = FastPath("image processor", "transformers")


@functools.lru_cache(maxsize=64)
def _watch(function: Any, kind: type) -> CodeWatch:
    classes = kind, Image.Image, torch.Tensor
    return CodeWatch(
        Calls((function,), classes, inside=_INSIDE, kernels=kernels, unreached=_DOWNLOADERS)
    )


def _is_rgb(image: Any) -> bool:
    return (
        isinstance(image, Image.Image) and image.mode == "RGB" and "transparency" not in image.info
    )


def _process_image(
    self: Any, image: Any, do_convert_rgb: Any, input_data_format: Any, kwargs: Any
) -> Any:
    """The image as a tensor. The library does not look at the other settings in `kwargs`."""
    if not _is_rgb(image) or do_convert_rgb not in (None, True, False) or input_data_format:
        return NotImplemented
    kind: type = type(self)
    if has_own_methods(self) or not _watch(_PROCESS_IMAGE, kind).holds():
        return NotImplemented
    step = functools.partial(_PROCESS_IMAGE, self, do_convert_rgb=do_convert_rgb, **kwargs)
    return tensors.convert(image, [step], (kind, do_convert_rgb), None)


class _Rendered(Plan):
    """A plan of Pillow's, as the start of one of torch's."""

    def __init__(self, plan: Plan) -> None:
        self.size, self.channels, self.paths, self._plan = plan.size, 3, (), plan

    def pixels(self, box: Box) -> np.ndarray:
        return rendering.render(cropped(self._plan, box))


def _family(kind: type) -> Any:
    """The class whose work this module knows, if `kind` has all of its steps."""
    qwen = getattr(sys.modules.get(_QWEN), "Qwen2VLImageProcessor", None)
    family: Any = qwen if qwen and issubclass(kind, qwen) else backends.TorchvisionBackend
    is_alike = all(getattr(kind, name, None) is getattr(family, name, None) for name in _STEPS)
    return family if is_alike else None


def _new_size(old: Size, settings: dict[str, Any], is_qwen: bool) -> Any:
    """The height and width after the resize. Any size that is missing makes it None."""
    size, (width, height) = settings["size"], old
    if not settings["do_resize"]:
        return height, width
    if is_qwen:
        limits = (
            settings["patch_size"] * settings["merge_size"],
            size.shortest_edge,
            size.longest_edge,
        )
        return sys.modules[_QWEN].smart_resize(height, width, *limits) if all(limits) else None
    if size.longest_edge or size.max_height:
        return None
    if size.shortest_edge:
        outline: Any = torch.empty((3, height, width), device="meta")
        return backends.get_resize_output_image_size(
            outline, size.shortest_edge, False, None, "channels_first"
        )
    return size.height, size.width


def _plan(image: Image.Image, settings: dict[str, Any], is_qwen: bool) -> Plan | None:
    size, crop = _new_size(image.size, settings, is_qwen), settings.get("crop_size")
    if not are_numbers(size, 2) or not all(1 < n <= resize.MOST_SIDE for n in (*size, *image.size)):
        return None
    (height, width), kept = size, size
    if settings.get("do_center_crop") and not is_qwen:
        kept = crop.height, crop.width  # type: ignore[union-attr]
    if not (are_numbers(kept, 2) and 1 < kept[0] <= height and 1 < kept[1] <= width):
        return None
    if (source := plan_or_copy(image)) is None:
        return None
    top, left = (height - kept[0]) // 2, (width - kept[1]) // 2
    box = _, _, right, bottom = left, top, left + kept[1], top + kept[0]
    plan = resize.resized(_Rendered(source), (width, height), _MODES[settings["resample"]])
    return Cropped(plan, lambda pixels: pixels[top:bottom, left:right], box)


def _patches(picture: torch.Tensor, side: int, merged: int, times: int) -> torch.Tensor:
    """Qwen2-VL's rows: one for each patch, with those that the model merges side by side."""
    _, height, width = picture.shape
    down, across = height // side // merged, width // side // merged
    lines = np.from_dlpack(picture.view(torch.uint8)).view(f"V{side * picture.element_size()}")
    grid = lines.reshape(3, down, merged, side, across, merged).transpose(1, 4, 2, 5, 0, 3)
    result = picture.new_empty((height * width // side**2, 3 * times * side**2))
    target = (
        np.asarray(result.view(torch.uint8))
        .view(lines.dtype)
        .reshape(down, across, merged, merged, 3, times, side)
    )
    target[...] = grid[..., None, :]
    return result


def _preprocess(self: Any, images: Any, kwargs: dict[str, Any]) -> Any:
    given = list(images) if type(images) in (list, tuple) else [images]
    kind: type = type(self)
    if not (given and all(map(_is_rgb, given))) or (family := _family(kind)) is None:
        return NotImplemented
    is_qwen, resample = family is not backends.TorchvisionBackend, kwargs["resample"]
    if any(map(kwargs.get, ("do_pad", "device", "input_data_format"))) or (
        is_qwen and not kwargs["do_resize"]
    ):
        return scope.decline("image processor with unusual settings")
    if not isinstance(resample, int | None) or resample not in _MODES:
        return scope.decline("resize with an unusual filter")
    if has_own_methods(self) or calls_are_redirected() or not _watch(_PREPROCESS, kind).holds():
        return NotImplemented
    if not (can_defer() and PROCESSOR.is_on() and resize.TENSOR_RESIZE.is_on()):
        return NotImplemented
    scaling = tuple(kwargs[name] for name in _SCALING)
    numbers = (one for value in scaling for one in (value if type(value) is tuple else [value]))
    if not all(isinstance(one, float | int | None) for one in numbers):
        return scope.decline("image processor with unusual settings")

    def scale(pixels: np.ndarray) -> Any:
        batch = torch.from_numpy(pixels.transpose(2, 0, 1)[None].copy())
        return self.rescale_and_normalize(batch, *scaling)[0]

    table = tensors.table_of([scale], (kind, scaling), 3)
    if table is None or not table.values.is_floating_point():
        return NotImplemented
    plans: list[Any] = [_plan(image, kwargs, is_qwen) for image in given]
    if None in plans:
        return scope.decline("image processor with unusual settings")
    if PROCESSOR.is_due():  # On one picture, since a call may have a whole batch of them.
        with scope.libraries_alone():
            theirs = _PREPROCESS(self, given[-1:], **kwargs)
        if not _are_alike(_features(plans[-1:], table, kwargs, is_qwen), theirs):
            PROCESSOR.switch_off()
            return NotImplemented
    scope.take(PROCESSOR.name)
    return _features(plans, table, kwargs, is_qwen)


def _features(
    plans: list[Plan], table: LookupTable, settings: dict[str, Any], is_qwen: bool
) -> Any:
    kind, pixels = settings["return_tensors"], map(resize.RENDERER.render, plans)
    data: dict[str, Any] = {}
    if is_qwen:
        side, *more = (settings[f"{name}_size"] for name in ("patch", "merge", "temporal_patch"))
        rows = [_patches(table.apply(one), side, *more) for one in pixels]
        data["pixel_values"] = torch.cat(rows) if len(rows) > 1 else rows[0]
        grids = [[1, plan.size[1] // side, plan.size[0] // side] for plan in plans]
        data["image_grid_thw"] = torch.tensor(grids)
    elif kind == "pt" and len({plan.size for plan in plans}) == 1:  # Stacked as bytes, not floats.
        data["pixel_values"] = table.apply(np.stack([native.pack(one, 3) for one in pixels]))
    else:
        data["pixel_values"] = list(map(table.apply, pixels))
    return backends.BatchFeature(data=data, tensor_type=kind)


def _are_alike(ours: Any, theirs: Any) -> bool:
    if type(ours) is list or type(ours) is backends.BatchFeature:
        if type(theirs) is not type(ours) or len(ours) != len(theirs):
            return False
        if type(ours) is list:
            return all(map(_are_alike, ours, theirs))
        return all(_are_alike(value, theirs[key]) for key, value in dict(ours).items())
    return are_same(ours, theirs)


_PROCESS_IMAGE: Any = hooks.hook(backends, "TorchvisionBackend.process_image", _process_image)
_PREPROCESS: Any = hooks.hook(
    image_processing_utils, "BaseImageProcessor._preprocess_image_like_inputs", _preprocess
)
