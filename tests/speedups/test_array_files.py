"""`np.load` and `torch.load` give the same results, errors and warnings with the speedups."""

import argparse
import io
import os
import pickle
import random
import threading
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from speedups_kit import damaged, outcome, same_with_speedups

NUMPY_DTYPES = ["?", "i1", "u1", ">i2", "u4", "i8", "f2", "f4", ">f8", "c8", "U3", "M8[s]", "i4,f4"]
TORCH_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64]
RARE_DTYPE = torch.int16 if torch.__version__ < "2.6" else torch.uint16  # 2.4 cannot save it.


def any_array(rng):
    shape = [rng.choice([0, 1, 2, 3, 3, 7, 40]) for _ in range(rng.randrange(4))]
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 99, shape)
    return np.asarray(values).astype(rng.choice(NUMPY_DTYPES), order=rng.choice("CF"))


def any_tensor(rng):
    tensor = (torch.rand(rng.choice([1, 3, 60]), rng.choice([0, 2, 2, 5, 90])) * 9).to(
        rng.choice([*TORCH_DTYPES * 3, RARE_DTYPE, torch.complex64])
    )
    views = [
        tensor,
        tensor,
        tensor.T,
        tensor[1:, ::2],
        tensor[0],
        tensor.sum(dtype=torch.float32) if not tensor.is_complex() else tensor.conj(),
    ]
    return rng.choice(views).requires_grad_(tensor.dtype == torch.float32 and rng.random() < 0.3)


def any_content(rng):
    tensor = any_tensor(rng).detach() if rng.random() < 0.5 else any_tensor(rng)
    return rng.choice(
        [
            tensor,
            (tensor, rng.randrange(1 << rng.randrange(70))),
            {"x": tensor, "name": "é" * rng.randrange(9), "rest": [None, True, rng.random()]},
            OrderedDict(a=tensor, b=any_tensor(rng), c=tensor.detach()[None]),
            rng.choice([torch.nn.Linear(2, 2).state_dict(), np.arange(3), torch.Size([1]), b"x"]),
        ]
    )


def test_any_npy_file(tmp_path):
    path, seen = tmp_path / "array.npy", Counter()
    for seed in range(900):
        rng = random.Random(seed)
        np.save(path, any_array(rng))
        if seed % 2:
            path.write_bytes(damaged(rng, path.read_bytes()))
        name, options = rng.choice([path, str(path)]), rng.choice([{}, {"allow_pickle": True}])
        seen.update(same_with_speedups(lambda: np.load(name, **options), seed))  # noqa: B023
    assert seen["np.load"] > 250, seen


@pytest.mark.parametrize("harm", [False, True], ids=["sound", "damaged"])
@pytest.mark.slow
def test_any_pt_file(tmp_path, harm):
    path, seen = tmp_path / "tensor.pt", Counter()
    for seed in range(400):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        torch.save(any_content(rng), path, _use_new_zipfile_serialization=harm or seed % 20 > 0)
        options = {"weights_only": True} if harm else {"weights_only": rng.choice([None, False])}
        options["map_location"] = rng.choice([None, "cpu", torch.device("cpu")])

        def load():
            return torch.load(path, **options)  # noqa: B023

        outcome(load, True)  # The first file of each outline is read by torch.
        if harm:
            path.write_bytes(damaged(rng, path.read_bytes()))
        seen.update(same_with_speedups(load, seed))
    assert seen["torch.load"] > (15 if harm else 80), seen


def test_tensors_that_shared_memory_still_do(tmp_path):
    base = torch.arange(6.0)
    torch.save([base, base[2:]], tmp_path / "pair.pt")

    def load():
        whole, part = torch.load(tmp_path / "pair.pt", weights_only=True)
        part += 1
        return whole, whole.untyped_storage().resizable(), whole.data_ptr() % 64

    for _ in range(2):
        assert same_with_speedups(load) == {"torch.load"}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_file_is_refused_as_ever(tmp_path):
    torch.save([torch.ones(1), MakesFolder(tmp_path / "made")], tmp_path / "code.pt")
    np.save(tmp_path / "code.npy", np.array([MakesFolder(tmp_path / "made")]))
    (result, *_), _ = outcome(lambda: torch.load(tmp_path / "code.pt", weights_only=True), True)
    assert result[:2] == ("raised", pickle.UnpicklingError)
    assert outcome(lambda: np.load(tmp_path / "code.npy"), True)[0][0][:2] == ("raised", ValueError)
    assert not (tmp_path / "made").exists()


def test_unusual_calls_go_to_the_library(tmp_path, monkeypatch):
    npy, pt = tmp_path / "a.npy", tmp_path / "a.pt"
    np.save(npy, np.arange(4))
    torch.save(torch.arange(4), pt)
    torch.save(torch.arange(4), tmp_path / "new.pt", pickle_protocol=4)
    torch.save(argparse.Namespace(a=1), tmp_path / "object.pt")
    calls = [
        lambda: np.load(npy, "r"),
        lambda: np.load(npy, encoding="utf-8"),
        lambda: np.load(npy, max_header_size=5),
        lambda: torch.load(pt, mmap=True),
        lambda: torch.load(pt, "meta").device,
        lambda: torch.load(pt, lambda storage, place: storage),
        lambda: torch.load(pt, unknown=1),
        lambda: torch.load(tmp_path / "new.pt"),
        lambda: torch.load(tmp_path / "object.pt", weights_only=False),
    ]
    for load in (np.load, torch.load):
        calls += [lambda load=load, name=name: load(name) for name in (tmp_path, "none", None)]
    for call in calls:
        assert not {"np.load", "torch.load"} & same_with_speedups(call)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert same_with_speedups(lambda: torch.load(pt)) == {"torch.load with unusual settings"}


@pytest.mark.parametrize("load", [np.load, torch.load])
def test_a_pipe_is_opened_once(tmp_path, load):
    os.mkfifo(pipe := tmp_path / "pipe")

    def read():
        writer = threading.Thread(target=pipe.write_bytes, args=(b"",))
        writer.start()
        try:
            return load(pipe)
        finally:
            writer.join()

    same_with_speedups(read)


def test_the_members_of_sound_and_damaged_npz_files(tmp_path):
    def members():
        with np.load(tmp_path / "a.npz") as archive:
            return [archive[key] for key in ("a", "b.npy", "names", "b")], archive[
                "missing" * (seed % 9 == 0) or "a"
            ]

    served = 0
    for seed in range(300):
        rng, values = random.Random(seed), np.random.default_rng(seed)
        dtype, shape = rng.choice(["u1", ">i2", "f4", "c8"]), (rng.randrange(300), 70)
        arrays = {
            "a": values.integers(0, 9, shape).astype(dtype).T,
            "b": np.array(1.5),
            "names": ["x"],
        }
        rng.choice([np.savez, np.savez_compressed])(file := io.BytesIO(), **arrays)
        data = damaged(rng, file.getvalue()) if seed % 2 else file.getvalue()
        (tmp_path / "a.npz").write_bytes(data)
        served += "np.load" in same_with_speedups(members, seed)
    assert served >= 150
