import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sample_kit import assert_same, quick
from torch.utils.data import default_collate

import stoker


@pytest.mark.filterwarnings("ignore:Windows is empty")
@quick
@given(
    labels=st.lists(st.sampled_from("aaab"), max_size=40),
    length=st.integers(1, 4),
    horizon=st.integers(0, 3),
    stride=st.integers(1, 3),
    target=st.sampled_from([None, "y", ["y", "x"]]),
    grouped=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64]),
)
def test_windows_equal_slices(labels, length, horizon, stride, target, grouped, dtype):
    rows = np.arange(len(labels))
    frame = pd.DataFrame({"x": rows, "series": labels, "y": rows + 100.0})
    expected = []
    for _, part in frame.groupby("series", sort=False) if grouped else [(None, frame)]:
        values = torch.tensor(part[["x", "y"]].to_numpy()).to(dtype)
        reach = length + (horizon if target else 0)
        for start in range(0, len(part) - reach + 1, stride):
            window, row = values[start : start + length], values[start + reach - 1]
            expected.append(
                (window, row[1] if target == "y" else row[[1, 0]]) if target else window
            )
    windows = stoker.Windows(
        frame if grouped else frame.drop(columns="series"),
        length,
        target=target,
        horizon=horizon,
        stride=stride,
        groups="series" if grouped else None,
        dtype=dtype,
    )
    assert_same(list(windows), expected)
    if expected:
        keys = [*reversed(range(len(expected))), 0]
        assert_same(windows._stoker_batch(keys), default_collate([expected[key] for key in keys]))


def test_every_kind_of_table_gives_the_same():
    values = np.column_stack([np.repeat([5.0, 7.0], 4), np.arange(8.0), np.arange(8.0) * 2])
    frame = pd.DataFrame(values, columns=["g", "a", "b"])
    expected = list(stoker.Windows(frame, 2, target="b", groups="g"))
    assert len(expected) == 4
    mixed = frame.assign(g=list("ppppqqqq"))
    for table, target, groups in [
        (values, 2, 0),
        (torch.tensor(values, requires_grad=True), -1, 0),
        (np.asfortranarray(values.astype(">f8")), 2, 0),
        (values[:, 1:].tolist(), 1, list("ppppqqqq")),
        (mixed.to_numpy(), 2, 0),
        (mixed.astype({"g": "category", "a": "Int64", "b": "Float32"}), "b", "g"),
        (frame.assign(g=pd.to_datetime(frame.g, unit="D")), "b", "g"),
        (frame.assign(g=[[1]] * 4 + [[2]] * 4), "b", "g"),
        (frame[["a", "b"]], "b", frame.g),
        (frame.to_records(index=False), "b", "g"),
        (pytest.importorskip("polars").DataFrame(mixed.to_dict("list")), "b", "g"),
    ]:
        assert_same(list(stoker.Windows(table, 2, target=target, groups=groups)), expected)


@pytest.mark.parametrize("make", [np.array, torch.tensor, pd.Series])
def test_a_single_series(make):
    windows = stoker.Windows(make([1.0, 2.0, 3.0, 4.0]), 2, target=0)
    assert_same(windows[-1], (torch.tensor([2.0, 3.0]), torch.tensor(4.0)))
    assert_same(windows._stoker_batch([1, 0]), default_collate([windows[1], windows[0]]))


@pytest.mark.parametrize("rows", [10, 100_000])
def test_the_table_is_copied_once_and_cannot_be_changed(rows):
    table = torch.zeros(rows, 2)
    windows = stoker.Windows(table, 3, target=0)
    table += 1
    for tensor in (*windows[0], *windows._stoker_batch([0, 1])):
        tensor += 1
    sent = pickle.dumps(windows)
    assert len(sent) < table.nbytes + 2000
    assert_same(pickle.loads(sent)[0], (torch.zeros(3, 2), torch.tensor(0.0)))


def test_columns_that_are_not_numeric_are_refused_by_name():
    frame = pd.DataFrame({"x": [1.0], "ticker": ["1"], "day": pd.to_datetime(["2020-01-01"])})
    with pytest.raises(stoker.StokerError, match=r"'ticker'.*'day'"):
        stoker.Windows(frame, 1)
    with pytest.raises(stoker.StokerError, match="'day'"):
        stoker.Windows(frame, 1, groups="ticker")


def test_missing_and_unfit_values_are_reported():
    frame = pd.DataFrame({"a": [1.0, np.nan, np.nan], "b": pd.array([1, 2, None], "Int64")})
    with pytest.warns(stoker.StokerWarning, match=r"2 in column 'a' \(first in row 1\), 1 in col"):
        assert stoker.Windows(frame, 3)[0].isnan().sum() == 3
    with pytest.raises(stoker.StokerError, match="column 'a'"):
        stoker.Windows(frame, 3, dtype=torch.int64)
    with pytest.warns(stoker.StokerWarning, match="do not fit torch.float16: 1 in column 1"):
        stoker.Windows(np.array([[1, 1e9]]), 1, dtype=torch.float16)
    with pytest.warns(stoker.StokerWarning, match="groups has 2 missing"):
        assert len(stoker.Windows(np.ones(4), 2, groups=["a", None, float("nan"), "a"])) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"length": 0}, ValueError, "length"),
        ({"length": 1.5}, TypeError, "length"),
        ({"stride": 0}, ValueError, "stride"),
        ({"horizon": -1}, ValueError, "horizon"),
        ({"target": "price"}, stoker.StokerError, "'price' is not one of the columns: 'a', 'b'"),
        ({"target": "a", "groups": "a"}, stoker.StokerError, "target='a'"),
        ({"groups": [1]}, stoker.StokerError, "1 labels for 2 rows"),
        ({"dtype": np.float32}, TypeError, "torch.dtype"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        stoker.Windows(pd.DataFrame({"a": [1, 2], "b": [3, 4]}), **{"length": 1, **arguments})


def test_a_table_that_is_too_short_warns():
    with pytest.warns(stoker.StokerWarning, match="needs 6 rows"):
        assert len(stoker.Windows(np.ones((5, 2)), 5, target=0)) == 0


def test_the_batch_hook_steps_aside_for_a_subclass_and_for_odd_keys():
    class Doubled(stoker.Windows):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert Doubled(np.ones(4), 2)._stoker_batch([0]) is NotImplemented
    for keys in ([0.5], [3], ["a"]):
        assert stoker.Windows(np.ones(4), 2)._stoker_batch(keys) is NotImplemented


@pytest.mark.parametrize(
    ("usual", "slip"),
    [
        ("North", "North "),
        ("North", "NORTH"),
        ("New York", "new\xa0 york"),
        (b"north", b" North"),
        (("North", 1), ("north", 1)),
    ],
)
@pytest.mark.parametrize("row", [0, 2])
def test_a_misspelt_group_that_gives_no_window_is_refused(usual, slip, row):
    labels = [slip if number == row else usual for number in range(5)]
    with pytest.raises(stoker.StokerError) as caught:
        stoker.Windows(np.arange(5.0), 2, groups=labels)
    assert f"{slip!r} and {usual!r}" in str(caught.value)


def test_labels_that_look_alike_are_series_of_their_own_if_each_gives_a_window():
    labels = ["a", "a", "A", "A", "short"]
    windows = stoker.Windows(np.arange(5.0), 2, groups=labels)
    assert [window.tolist() for window in windows] == [[0, 1], [2, 3]]
    with pytest.raises(stoker.StokerError, match="2 of the 3 rows"):
        stoker.Windows(np.arange(5.0), 2, target=0, groups=labels)
