"""An error, a skip, a stall and a crash name the file that the sample was reading."""

import contextlib
import importlib
import os
import pickle
import signal
import weakref
from unittest import mock

import numpy as np
import pytest
from loader_kit import Calls, Items, both_platforms, first_time, flat, wait_until

from stoker._engine import notices
from stoker._worker import reads

OPEN = open
READERS = {
    "pathlib": lambda module, path: path.read_bytes(),
    "numpy": lambda module, path: module.load(path),
    "PIL.Image": lambda module, path: module.open(path),
    "cv2": lambda module, path: module.imread(str(path)),
    "torchvision.io": lambda module, path: module.decode_image(str(path)),
    "soundfile": lambda module, path: module.read(path),
    "h5py": lambda module, path: module.File(path),
    "av": lambda module, path: module.open(str(path)),
    "torchcodec.decoders": lambda module, path: module.VideoDecoder(str(path)),
}


@pytest.fixture
def reading(tmp_path):
    """Makes a function that reads a sample's own file, and at sample 6 goes on to `fault`."""

    def reading(fault, library="pathlib"):
        def sample(index):
            with contextlib.suppress(Exception):  # Only the opening matters.
                READERS[library](module, tmp_path / f"{index}.bin")
            return fault() if index == 6 else index

        try:
            module = importlib.import_module(library)
        except Exception as error:
            pytest.skip(repr(error))
        return sample

    for index in range(8):
        (tmp_path / f"{index}.bin").write_bytes(b"damaged")
    return reading


def fail():
    raise ValueError("no name in here")


def story(error):
    return "".join([str(error.value), *getattr(error.value, "__notes__", ())])


@pytest.mark.parametrize("library", READERS)
def test_an_error_names_the_file_of_any_reader(load, reading, library):
    with pytest.raises(ValueError) as error:
        list(load(Calls(reading(fail, library), 8), num_workers=0))
    assert "sample 6 of Calls, after opening " in story(error)
    assert "6.bin" in story(error) and "5.bin" not in story(error)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_and_a_skip_name_it_wherever_it_loads(load, reading, reports, workers, threads):
    options = {"num_workers": workers, "threads": threads}
    with pytest.raises(ValueError) as error:
        list(load(Calls(reading(fail), 8), **options))
    assert story(error).count(".bin") == story(error).count("6.bin") == 1
    assert 6 not in flat(load(Calls(reading(fail), 8), on_error="skip", **options))
    assert reports.one_warning(r"Skipped sample 6 of Calls, after opening \S+/6.bin: ValueError")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_opened_nothing_is_not_given_anothers_file(load, reading, workers):
    read = reading(fail)
    dataset = Calls(lambda index: fail() if index == 19 else read(0), 20)
    with pytest.raises(ValueError) as error:
        list(load(dataset, num_workers=workers))
    assert ".bin" not in story(error)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_is_named_where_files_come_too_quickly_for_hooks(
    load, tmp_path, monkeypatch, workers
):
    monkeypatch.setattr(reads, "_QUICK_FILE", 60)
    np.save(tmp_path / "0.npy", 0)
    (tmp_path / "1.npy").write_bytes(b"damaged")
    dataset = Calls(lambda index: np.load(tmp_path / f"{index // 1999}.npy"), 2000)
    with pytest.raises(ValueError) as error:
        list(load(dataset, batch_size=200, num_workers=workers))
    assert f"after opening {tmp_path}/1.npy" in story(error)


def test_a_stream_names_the_file_that_an_earlier_item_opened(load, tmp_path):
    def lines():
        with open(tmp_path / "shard.txt") as file:
            yield from map(int, file)

    (tmp_path / "shard.txt").write_text("1\n" * 9 + "damaged\n")
    with pytest.raises(ValueError, match=r"after opening \S+shard.txt"):
        list(load(Items(lines), num_workers=1))


def test_a_skips_line_is_still_the_datasets(load, reports, tmp_path):
    np.save(tmp_path / "0.npy", 0)
    dataset = Calls(lambda index: len(open(tmp_path / f"{index // 7}.npy", "rb").name), 8)  # noqa: SIM115
    list(load(dataset, on_error="skip"))
    assert reports.one_warning(f"FileNotFoundError.*{__file__}, line")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stall_names_it(load, reading, reports, monkeypatch, tmp_path, workers):
    def stall():
        wait_until(released.exists)
        return 6

    def warn(text):
        if "6.bin" in text:
            released.touch()
        original(text)

    released, original = tmp_path / "released", notices.warn
    monkeypatch.setattr(notices, "warn", warn)
    monkeypatch.setattr(notices.log, "warning", lambda _, text: warn(text))
    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.5")
    assert flat(load(Calls(reading(stall), 8), num_workers=workers)) == list(range(8))
    assert reports.said(r"stalled.*sample 6 of Calls, after opening \S+/6.bin")


@both_platforms
def test_a_crash_names_it(load, reading, reports, tmp_path):
    def crash():
        return os.kill(os.getpid(), signal.SIGKILL) if first_time(tmp_path / "died") else 6

    assert flat(load(Calls(reading(crash, "cv2"), 8))) == list(range(8))
    assert reports.one_warning(r"killed.*sample 6 of Calls, after opening \S+/6.bin")


def test_a_path_from_an_array_is_named_and_a_format_is_not(load, tmp_path):
    def sample(index):
        with open(paths[0], "rb"):
            cv2.imencode(".png", np.zeros((2, 2), np.uint8))
        fail()

    cv2, paths = pytest.importorskip("cv2"), np.array([__file__])
    with pytest.raises(ValueError) as error:
        list(load(Calls(sample, 1), num_workers=0))
    assert f"after opening {__file__}." in story(error)


def test_a_path_that_downloads_is_asked_only_by_the_reader(load):
    class Remote:
        downloads = 0

        def __fspath__(self):
            self.downloads += 1
            return __file__

    def sample(index):
        with open(path := Remote(), "rb"):
            return path.downloads

    assert flat(load(Calls(sample, 2), num_workers=0)) == [1, 1]


def test_looking_for_the_file_does_not_replace_the_error(load):
    def sample(index):
        gone = weakref.proxy(set())
        return fail() or gone

    with pytest.raises(ValueError, match="no name in here"):
        list(load(Calls(sample, 1), num_workers=0, speedups=False))


def test_openers_that_a_dataset_has_stored_are_still_recognized(load):
    def sample(index):
        assert pickle.loads(pickle.dumps(opener)) is opener
        return {open: 1}[opener] + (pickle.loads(pickle.dumps(decoder)) is image.open)

    image = pytest.importorskip("PIL.Image")
    opener, decoder = open, image.open
    assert flat(load(Calls(sample, 2), num_workers=0)) == [2, 2]


@pytest.mark.parametrize("kind", [mock.Mock, mock.MagicMock])
@pytest.mark.parametrize("name", ["PIL.Image.open", "h5py.File", "av.open", "builtins.open"])
def test_a_mock_of_an_opener_is_left_alone(load, name, kind):
    library, _, function = name.rpartition(".")
    module = pytest.importorskip(library)
    with mock.patch(name, fake := kind(return_value=7)):
        source = Calls(lambda index: getattr(module, function) is fake and fake("a.b"), 2)
        if library == "builtins":  # The loader opens files of its own.
            fake.side_effect = lambda *given, **more: (
                7 if given == ("a.b",) else OPEN(*given, **more)
            )
        assert flat(load(source, num_workers=0)) == [7, 7]


def test_a_thread_may_open_a_file_between_two_batches():
    noted = reads.Reads(mock.Mock(), mock.Mock(is_stream=False), False)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, reads.listener, "reads", reads.listener.reads)
        noted.on_thread(0)
        reads._on_read(("ahead.bin",))
        noted.end()  # Of a batch without the hooks.
        noted.begin()
        noted.end()
    assert "ahead.bin" in noted.latest()
