"""Wrote `stores/`, on Python 3.11, with the source of commit 9138bd9 on PYTHONPATH.

The files stand for what users have on their disks, so they are never made again.
"""

import contextlib
import os
import pathlib
import pickle

import golden_datasets as golden

import stoker

# A pickle holds absolute paths. These lead to wherever the reader has its working folder.
HERE = pathlib.Path("/proc/self/cwd")


def filled(dataset):
    for index in range(len(dataset)):
        dataset[index]
    return dataset


def main():
    folder = pathlib.Path(__file__).resolve().with_name("stores")
    folder.mkdir()
    os.chdir(folder)
    stoker.pack(golden.Varied(), "pack", num_workers=0)
    stoker.pack(golden.wrapped("pack"), "pack-of-wrapped", num_workers=0)
    stopping = golden.Varied()
    stopping.stop_at = 20
    with contextlib.suppress(OSError):
        stoker.pack(stopping, "unfinished", num_workers=0)
    filled(stoker.cached(golden.wrapped("pack"), "cache-of-wrapped"))
    filled(stoker.cached(golden.Readings(), "cache-of-pickles"))
    datasets = {
        "packed": stoker.Packed(HERE / "pack"),
        "records": stoker.Records([*golden.rows(), golden.Readings()[3]]),
        "windows": golden.windows(),
        "cached": filled(stoker.cached(golden.Varied(), HERE / "cache")),
        "cached-unnamed": filled(stoker.cached(golden.Varied(), transform=golden.name_of)),
    }
    for name, dataset in datasets.items():
        pathlib.Path(f"{name}.pickle").write_bytes(pickle.dumps(dataset))
    pathlib.Path(".gitattributes").write_text("* binary\n")


if __name__ == "__main__":
    main()
