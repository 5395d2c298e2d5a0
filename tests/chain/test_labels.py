"""Labels to codes and back."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxhmm as jh

DAYS = ["wet", "dry", None, "wet"]


@pytest.mark.parametrize(
    "data",
    [
        DAYS,
        ["wet", "dry", np.nan, "wet"],
        ["wet", "dry", pd.NA, "wet"],
        pd.Series(DAYS, dtype="string"),
        pd.Series(DAYS, dtype="category"),
        pd.Series([7, 5, None, 7], dtype="Int64"),
        np.array([7, 5, np.nan, 7]),
        np.ma.array(["wet", "dry", "?", "wet"], mask=[0, 0, 1, 0]),
    ],
)
def test_every_kind_of_missing_entry(data):
    labels = jh.Labels(data)
    assert len(labels) == 2
    assert_array_equal(labels.encode(data), [1, 0, np.nan, 1])


def test_ragged_round_trip():
    data = [DAYS, [], ["fog"]]
    labels = jh.Labels(data)
    assert [part.tolist() for part in labels.decode(labels.encode(data))] == data
    decoded = labels.decode(jh.Sequences([[0, 9], [2, 1]], [1, 2]))
    assert [part.tolist() for part in decoded] == [["dry"], ["wet", "fog"]]


def test_groups_are_sequences():
    groups = pd.Series(["b", "a", "b"]).groupby([7, 9, 7])
    assert [part.tolist() for part in jh.Labels(groups).encode(groups)] == [[1, 1], [0]]


def test_order():
    assert jh.Labels("GATTACA").encode("CAT").tolist() == [1, 0, 3]
    assert jh.Labels(["low", "high"], sort=False).names == ("low", "high")
    levels = pd.Categorical(["high", "low"], categories=["low", "mid", "high"])
    assert jh.Labels(pd.Series(levels)).encode(levels).tolist() == [2, 0]


def test_bad_input():
    labels = jh.Labels(DAYS)
    with pytest.raises(ValueError, match=r"data\[1\]\[2\] is 'fog'"):
        labels.encode([["dry"], ["wet", "wet", "fog"]])
    with pytest.raises(ValueError, match=r"codes\[1\] is -1"):
        labels.decode([0, -1])
    with pytest.raises(ValueError, match="sort=False"):
        jh.Labels(["a", 1])
