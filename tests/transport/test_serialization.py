"""What a parcel holds when it is meant for another host."""

import dataclasses
import types

import torch

from stoker._loader.gather import _share
from stoker._transport.serialization import deserialize


class OnGpu(torch.Tensor):
    """Says that it is on a GPU, and refuses to be pickled from there."""

    is_cpu, is_cuda = False, True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol):
        raise AssertionError("it was not copied to the host")


@dataclasses.dataclass
class Detection:
    boxes: torch.Tensor
    extra: object


def test_gather_sends_copies_of_a_gpus_tensors_from_inside_any_object():
    boxes = torch.arange(4.0).as_subclass(OnGpu)
    log = types.SimpleNamespace(too_long=False, places=lambda: types.SimpleNamespace(places=[0]))
    (sent,) = deserialize(_share(log, [Detection(boxes, types.SimpleNamespace(same=boxes))])[1])
    assert type(sent.boxes) is torch.Tensor and sent.boxes.tolist() == [0, 1, 2, 3]
    assert sent.extra.same is sent.boxes
