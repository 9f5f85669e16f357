"""Wrote `stores/objects/`, on Python 3.11, with the source of commit 9138bd9 on PYTHONPATH.

The files stand for what users have on their disks, so they are never made again.
"""

import os
import pathlib
import pickle

import stoker


def main():
    os.chdir(pathlib.Path(__file__).resolve().with_name("stores"))
    os.mkdir("objects")
    mix = stoker.Mix({"a": stoker.Records(range(4)), "b": range(10, 14)})
    loader = stoker.DataLoader(mix, batch_size=4)
    list(loader)
    objects = {
        "mix": mix,
        "loader": loader,
        "zip": stoker.Zip([loader, stoker.DataLoader(range(4), batch_size=2)]),
        "stats": loader.stats(),
        # These paths lead to wherever the reader has its working folder.
        "packed-by-url": stoker.Packed("local:///proc/self/cwd/pack"),
        "shard-sampler": stoker.Packed("/proc/self/cwd/pack").shard_sampler(seed=3),
    }
    for name, value in objects.items():
        pathlib.Path("objects", f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main()
