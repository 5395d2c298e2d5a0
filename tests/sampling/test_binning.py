import numpy as np
import pandas as pd
import pytest

from jaxhmm.statespace.spiking.binning import bin_spikes


def test_counts_match_a_histogram_in_every_form_of_input():
    random = np.random.default_rng(0)
    times, units = random.uniform(-1, 11, 500), random.integers(3, size=500)
    trains = [times[units == unit] for unit in range(3)]
    expected = np.stack([np.histogram(train, np.arange(2, 9.1, 0.25))[0] for train in trains], 1)
    labels = pd.Series(np.array(list("abc"))[units])
    for arguments in [{"times": trains}, {"times": pd.Series(times), "units": labels}]:
        np.testing.assert_array_equal(
            bin_spikes(width=0.25, start=2, stop=9.1, **arguments), expected
        )


def test_spikes_on_edges_go_to_the_later_bin():
    times = np.round(30 + 0.1 * np.arange(9200), 1)
    np.testing.assert_array_equal(bin_spikes(times, 0.1, start=30, stop=950), np.ones((9200, 1)))


def test_silent_units_keep_their_columns():
    assert bin_spikes([[], [0.5, 1.5]], 1).tolist() == [[0, 1], [0, 1]]
    assert bin_spikes([], 1, stop=2).tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [1, np.nan], "width": 1}, r"times\[1\] is nan"),
        ({"times": [1], "width": 0}, "width is 0"),
        ({"times": [1], "width": 1, "start": 3, "stop": 2}, "stop is 2"),
        ({"times": [1, 2], "width": 1, "units": [0]}, "units has shape"),
        ({"times": [1, 2], "width": 1, "units": [0, np.nan]}, r"units\[1\]"),
        ({"times": [1.7e9], "width": 1e-3}, "same units"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        bin_spikes(**arguments)


def test_linear_track(data_folder):
    spikes = pd.read_csv(data_folder / "linear_track_spikes.csv")
    known = pd.read_csv(data_folder / "linear_track_posterior_computed.csv")
    counts = bin_spikes(spikes.time, 0.1, units=spikes.unit, start=30, stop=950)
    assert counts.shape == (9200, 31)
    for unit in (15, 27):
        np.testing.assert_array_equal(counts[:, unit], known[f"count_{unit}"])
