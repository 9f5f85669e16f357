"""A table, however it was saved, gives the clean table's result or a message with the cause."""

import io
import pathlib

import numpy as np
import pandas as pd
import pytest
import torch

import stoker
from stoker import Records, StokerError, StokerWarning, Windows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pl = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
READERS = [pd.read_parquet, pq.read_table, pl.read_parquet]
PANEL = pd.DataFrame({"g": list("aaabbb"), "t": [0, 1, 2] * 2, "y": [0.0, 1, 2, 10, 11, 12]})
BY_SERIES = [[0, 1], [1, 2], [10, 11], [11, 12]]
DAYS = pd.date_range("2020-01-09", periods=3)


def values(windows):
    return [window.flatten().tolist() for window in windows]


def saved(frame, read=pq.read_table):
    return read(io.BytesIO(frame.to_parquet()))


@pytest.mark.parametrize("read", READERS)
def test_missing_categories_form_their_own_group(read):
    frame = pd.DataFrame({"g": pd.Categorical(["a", "a", None, None, "b", "b"]), "y": range(6)})
    with pytest.warns(StokerWarning, match="groups has 2 missing"):
        assert values(Windows(saved(frame, read), 2, groups="g")) == [[0, 1], [2, 3], [4, 5]]


def test_a_null_in_a_dictionary_of_numbers_is_nan():
    column = pa.array([10, None, 30]).dictionary_encode()
    for table in (pa.table({"a": column}), pa.record_batch({"a": column}), column):
        with pytest.warns(StokerWarning, match="missing values"):
            np.testing.assert_equal(values(Windows(table, 3)), [[10, np.nan, 30]])


@pytest.mark.parametrize("container", [pa.table, pl.DataFrame, pd.DataFrame])
def test_large_ids_stay_apart_beside_a_null(container):
    ids = [2**60, 2**60, 2**60 + 1, 2**60 + 1, None]
    table = container({"g": pd.array(ids) if container is pd.DataFrame else ids, "y": [*range(5)]})
    for arguments in ((table, "g"), (np.arange(5), table["g"])):
        with pytest.warns(StokerWarning, match="groups has 1 missing"):
            assert values(Windows(arguments[0], 2, groups=arguments[1])) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("ids", [np.full(2, 2.0**60), np.full(2, 2.0**25, "f4")])
def test_ids_that_are_floats_already_may_have_merged(ids):
    with pytest.warns(StokerWarning, match="series may have merged"):
        Windows(np.ones(2), 2, groups=ids)


@pytest.mark.parametrize("offset", [0, 0.0, 0.5])
@pytest.mark.parametrize("container", [np.array, torch.tensor, pd.Series, pd.DataFrame])
def test_values_that_the_dtype_rounds_together_are_reported(container, offset):
    times = 1_700_000_000 + 10 * np.arange(4) + offset
    with pytest.warns(StokerWarning, match=r"do not fit torch.float32: \d in column 0"):
        Windows(container(times), 4)
    assert values(Windows(container(times), 4, dtype=torch.float64)) == [times.tolist()]


def test_ordinary_rounding_is_not_reported_and_that_of_huge_integers_is():
    columns = {"a": [0.1, 0.2], "b": [0.1, 0.1], "c": [0.3, 0.1 + 0.2], "d": [1e30, 3e30]}
    Windows(pd.DataFrame({**columns, "e": [2**24, 2**40], "f": [True, False]}), 1)
    with pytest.warns(StokerWarning, match="do not fit torch.float64: 1 in column 0"):
        Windows(np.array([2**60, 2**60 + 1]), 1, dtype=torch.float64)


def test_groups_from_pandas_are_matched_by_index():
    by_time = PANEL.sort_values("t")
    for table in (by_time[["y"]], by_time["y"]):
        for groups in (PANEL["g"], PANEL[["g"]], by_time["g"].to_numpy()):
            assert values(Windows(table, 2, groups=groups)) == BY_SERIES
    assert values(Windows(PANEL["y"][1:], 2, groups=PANEL["g"])) == BY_SERIES[1:]
    renamed = PANEL["y"].set_axis(list("uvwxyz"))
    assert values(Windows(renamed, 2, groups=PANEL["g"])) == BY_SERIES
    with pytest.raises(StokerError, match=r"another index.*lacks"):
        Windows(PANEL["y"].set_axis(range(2, 8)), 2, groups=PANEL["g"])
    with pytest.raises(StokerError, match=r"another index.*repeats"):
        Windows(by_time.set_index("t")["y"], 2, groups=PANEL.set_index("t")["g"])


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, pd.Series, pl.Series])
def test_a_target_may_be_columns_or_a_mask_but_not_labels(container):
    table = np.arange(20.0).reshape(5, 4)
    for target in ([False, False, True, True], [2, 3], [2, -1]):
        assert Windows(table, 2, target=container(target))[0][1].tolist() == [10, 11]
    for labels in (
        [0, 1, 1, 0, 1],
        [0, 1, 1],
        [0.5, 1.5, 2.0, 7.0, 1.0],
        [True, False] + [True] * 3,
    ):
        with pytest.raises(StokerError, match="add them to the table as a column"):
            Windows(table, 2, target=container(labels))


def test_odd_targets_are_named():
    table = np.column_stack([np.zeros(3), np.arange(3), np.arange(3) * 2])
    assert Windows(table, 1, target=[False, False, True], groups=0)[0][1].tolist() == [2]
    frame = PANEL[["t", "y"]]
    assert Windows(frame, 1, target=frame.columns == "y")[3][1].tolist() == [11]
    assert Windows(frame, 1, target=["y", "y"])[3][1].tolist() == [11, 11]
    with pytest.raises(StokerError, match="target=True is not one of the columns"):
        Windows(table, 1, target=True)
    with pytest.raises(StokerError, match="target='z' is not one of the columns"):
        Windows(frame, 1, target=["y", "z"])
    with pytest.raises(StokerError, match="add them to the table"):
        Windows(table, 1, target=np.ones((3, 1)) * 7)


@pytest.mark.parametrize("read", READERS)
def test_an_index_that_parquet_kept_is_no_column(read):
    table = saved(PANEL[["y"]].iloc[[0, 1, 4, 5]], read)
    assert values(Windows(table, 4)) == [[0, 1, 11, 12]]
    assert Records(table)[2] == {"y": 11}


def test_a_named_index_in_arrow_is_left_out_and_may_be_the_groups():
    table = saved(PANEL.set_index(["g", "t"]))
    assert values(Windows(table, 2, groups="g")) == BY_SERIES
    assert Records(table)[3] == {"y": 10}


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_an_index_that_csv_kept_is_reported(read):
    with pytest.warns(StokerWarning, match="has no header"):
        Windows(read(io.StringIO(PANEL[["y"]].to_csv())), 2)


def test_records_reads_every_arrow_container_by_row():
    table = pa.table({"file": ["a", "b", "c"], "label": [1, 2, None]})
    for items in (table, table.to_batches()[0], table.to_reader(2), table.to_struct_array()):
        assert list(Records(items)) == table.to_pylist()
    assert list(Records(table["label"])) == [1, 2, None]
    with pytest.raises(StokerError, match="'a' is repeated"):
        Records(table.rename_columns(["a", "a"]))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"file": ["a", "b"], "label": [1, 2]}, "only the keys"),
        ("train.jsonl", "train.jsonl.*read the file"),
        (b"train.jsonl", "read the file"),
        (pathlib.Path("train.jsonl"), "read the file"),
        (pl.LazyFrame({"a": [1]}), "collect"),
    ],
)
def test_records_refuses_what_does_not_iterate_over_rows(items, message):
    with pytest.raises(stoker.StokerError, match=message):
        Records(items)


@pytest.mark.parametrize(
    "index",
    [DAYS, DAYS.tz_localize("UTC"), DAYS.to_period(), DAYS - DAYS[0], DAYS.date, DAYS.astype(str)],
    ids=["times", "zoned", "periods", "durations", "dates", "text"],
)
def test_rows_that_go_back_in_time_are_reported(index):
    frame = pd.DataFrame({"y": [0, 1, 2]}, index=index)
    assert values(Windows(frame, 3)) == [[0, 1, 2]]
    for table in (frame[::-1], frame["y"][::-1]):
        with pytest.warns(StokerWarning, match="back in time in 2 of 3 rows, first in row 1"):
            Windows(table, 2)


def test_time_may_start_again_only_with_another_series():
    panel = PANEL.assign(t=[*DAYS, *DAYS])
    for table in (panel.set_index("t"), saved(panel.set_index("t"))):
        assert values(Windows(table, 2, groups="g")) == BY_SERIES
    for table in (panel.set_index(["g", "t"]), saved(panel.set_index(["g", "t"]))):
        with pytest.warns(StokerWarning, match="first in row 3.*groups="):
            Windows(table, 2)
