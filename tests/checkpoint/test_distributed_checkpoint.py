"""`torch.distributed.checkpoint` in one process. ranks_job.py has it on several ranks."""

import many_kit as kit
import pytest
import torch.distributed.checkpoint as dcp
from loader_kinds import KINDS, whole_numbers

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore::stoker.StokerWarning"
)


@pytest.mark.parametrize("steps", [0, 2, None], ids=["at the start", "midway", "at the end"])
@pytest.mark.parametrize(
    "kind", ["shuffled", "generator", "distributed", "own state", "saving iterator", "zip, cycling"]
)
@pytest.mark.many_cases
def test_a_loader_resumes_whether_it_is_new_or_in_use(kind, steps, tmp_path):
    kit.seed_all(0)
    batches = iter(loader := KINDS[kind]())
    kit.take(batches, steps)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    rest = whole_numbers(kit.take(loader if steps is None else batches, None))
    for is_in_use in (False, True):
        kit.seed_all(0)
        loader = KINDS[kind]()
        if is_in_use:
            next(batches := iter(loader))
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        assert whole_numbers(kit.take(loader, None)) == rest
