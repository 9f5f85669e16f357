"""Wrote `stores_833a11e/`, on Python 3.11, with the source of that commit on PYTHONPATH.

The files stand for what users have on their disks, so they are never made again.
"""

import contextlib
import lzma
import os
import pathlib
import pickle
import shutil

import golden_datasets as golden
import golden_files as files
from make_stores import HERE, filled

import stoker


def main():
    folder = pathlib.Path(__file__).resolve().with_name("stores_833a11e")
    folder.mkdir()
    os.chdir(folder)
    files.write_texts("old")
    stoker.pack(golden.Varied(), "pack", num_workers=0)
    stoker.pack(files.Labelled(), "pack-of-files", num_workers=0)
    files.Labelled.stop_at = 17
    with contextlib.suppress(OSError):
        stoker.pack(files.Labelled(), "unfinished", num_workers=0)
    files.Labelled.stop_at = None
    filled(stoker.cached(files.Labelled(), "cache-of-files"))
    datasets = {
        "packed": stoker.Packed(HERE / "pack"),
        "cached": filled(stoker.cached(golden.Varied(), HERE / "cache")),
    }
    for name, dataset in datasets.items():
        pathlib.Path(f"{name}.pickle").write_bytes(pickle.dumps(dataset))
    list(stoker.DataLoader(files.Labelled(files.TEXTS), cache_path="file-cache"))
    table = pathlib.Path("file-cache/files.stoker-cache")  # Most of it is empty links.
    pathlib.Path("files.stoker-cache.xz").write_bytes(lzma.compress(table.read_bytes()))
    shutil.rmtree("file-cache")
    shutil.rmtree("texts")
    pathlib.Path(".gitattributes").write_text("* binary\n")


if __name__ == "__main__":
    main()
