"""Figures that check how long a model stays in its states."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from matplotlib import lines, patches, ticker
from matplotlib.axes import Axes

from jaxhmm.core.reader import aligned, as_matrix
from jaxhmm.core.sequences import Sequences, read_sequences, require_entries
from jaxhmm.core.times import in_unit, read_times
from jaxhmm.core.types import Series
from jaxhmm.hmm.data import require_inputs, require_times
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.runs import stays_of
from jaxhmm.hmm.transitions import SemiMarkov
from jaxhmm.plot.canvas import GREY, new_axes, side_legend, state_colours, state_names
from jaxhmm.trellis.results import Decoded

_MOST_BARS, _GRID = 40, 200
# Expected shares are averaged over the covariates of at most so many sequences.
_MOST_AVERAGED = 1000


def stays(
    model: HMM, states: Series | Decoded, *, names: Sequence | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the model's law of a stay in each state over the stays of a decoded path.

    Stays that the data cuts short are left out. Viterbi's path has too few brief stays where the
    states overlap; one from `sample_posterior` does not.

    Args:
        model: an HMM with a `SemiMarkov` transition, or with one matrix, whose stays are geometric.
        states: a path, or many, or the result of `viterbi`.
        names: a name for each state.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if the transition varies, or the path has no whole stay.

    >>> from jaxhmm import emissions
    >>> hmm = HMM([1, 0], [[0.5, 0.5], [0.1, 0.9]], emissions.Normal([0.0, 4.0], 1.0))
    >>> stays(hmm, [0, 0, 1, 1, 1, 0]).lines[0].get_ydata().round(3).tolist()
    [0.5, 0.25, 0.125]
    """
    path = _read_states(model, states)
    lengths = np.asarray(path.lengths)
    found, spans = stays_of(np.asarray(path.values), lengths)
    ends, edges = np.cumsum(spans), np.append(0, np.cumsum(lengths))
    cut = np.isin(ends, edges) | (np.isin(ends - spans, edges) & model._initial._stationary)
    # So is a stay beside a step whose state is unknown.
    cut |= np.convolve(found < 0, np.ones(3))[1:-1] > 0
    if cut.all():
        raise ValueError("states holds no whole stay: each runs into an end of its sequence.")
    found, spans = found[~cut], spans[~cut]
    width = -(-spans.max() // _MOST_BARS)
    bars = np.arange(0, spans.max() + width, width) + 0.5
    laws, ax = _stay_probabilities(model, int(bars[-1])), ax or new_axes(7, 3.5)
    for state, colour in enumerate(state_colours(model.num_states)):
        if len(own := spans[found == state]):
            shares = np.histogram(own, bars)[0] / (len(own) * width)
            ax.stairs(shares, bars, fill=True, color=colour, alpha=0.15)
            ax.stairs(shares, bars, color=colour, linewidth=0.7)
        marker = "o" if width == 1 else ""
        ax.plot(
            1 + np.arange(laws.shape[1]), laws[state], color=colour, marker=marker, markersize=3
        )
    ax.set(xlabel="length of a stay, in steps", ylabel="probability")
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    kinds = {
        "fitted": lines.Line2D([], [], color=GREY),
        "decoded": patches.Patch(color=GREY, alpha=0.3),
    }
    return _legend(ax, model, names, kinds)


def prevalence(
    model: HMM,
    states: Series | Decoded,
    *,
    times: Series,
    inputs: Series | None = None,
    names: Sequence | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the share of subjects in each state against the time since their first visit.

    The observed shares carry each visit's state forward to the next, so they lag a little. They are
    Aalen and Johansen's estimates, which allow for records that end early.

    Args:
        model: an HMM with a `ContinuousTime` transition.
        states: each visit's state, seen or decoded, with -1 or NaN where it is unknown.
        times, inputs: as for the model. The expected shares hold each subject's first inputs.
        names: a name for each state.
        ax: the axes to draw on; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if the model is not in continuous time, or the data spans no time.

    >>> from jaxhmm import emissions, transitions
    >>> dying = transitions.ContinuousTime([[0, 0.5], [0, 0]], exact=1)
    >>> hmm = HMM([1, 0], dying, emissions.Categorical(np.eye(2)))
    >>> ax = prevalence(hmm, [[0, 1], [0, 0]], times=[[0, 1], [0, 2]])
    >>> [round(float(line.get_ydata()[-1]), 2) for line in ax.lines]
    [0.5, 0.37, 0.5, 0.63]
    """
    chain, path = require_times(model, times), _read_states(model, states)
    require_inputs(model, inputs)
    assert chain is not None
    instants, lengths = aligned(read_times(times), path, "times").values, np.asarray(path.lengths)
    starts = (np.cumsum(lengths) - lengths)[lengths > 0]
    subject = np.repeat(np.arange(len(starts)), lengths[lengths > 0])
    since = np.asarray(in_unit(instants - instants[starts][subject], chain.unit, "times"))
    if not (np.all(since >= 0) and since.max(initial=0) > 0):
        raise ValueError("times must rise within each sequence, and span some time.")
    grid, known = np.linspace(0, since.max(), _GRID), path.values >= 0
    observed = _observed(
        np.asarray(path.values)[known], since[known], subject[known], grid, model.num_states
    )

    covariates, count = None, 1
    if inputs is not None:
        rows = as_matrix(aligned(read_sequences(inputs, "inputs")[0], path, "inputs").values)
        rows = np.asarray(rows)[starts[:: len(starts) // _MOST_AVERAGED + 1]]
        covariates, count = Sequences(np.repeat(rows[:, None], _GRID, 1)), len(rows)
    nothing = Sequences(np.full((count, _GRID, *model.emission.event_shape), np.nan))
    ahead = model.filter(nothing, times=Sequences(np.tile(grid, (count, 1))), inputs=covariates)
    expected, ax = np.mean(ahead.probs.padded, 0), ax or new_axes(7, 3.5)
    for state, colour in enumerate(state_colours(model.num_states)):
        ax.plot(grid, observed[:, state], color=colour, drawstyle="steps-post", linewidth=1.2)
        ax.plot(grid, expected[:, state], "--", color=colour)
    ax.set(xlabel=f"{chain.unit or 'time'} since the first visit", ylabel="share of subjects")
    ax.set(xmargin=0, ylim=(0, 1))
    styles: dict = {"observed": "-", "expected": "--"}
    kinds = {name: lines.Line2D([], [], color=GREY, linestyle=x) for name, x in styles.items()}
    return _legend(ax, model, names, kinds)


def _read_states(model: HMM, states: Series | Decoded) -> Sequences:
    path = read_sequences(states.states if isinstance(states, Decoded) else states, "states")[0]
    values = np.nan_to_num(np.asarray(path.values, float), nan=-1).reshape(len(path.values))
    rule = f"it must be a state from 0 to {model.num_states - 1}, or -1 or NaN if unknown"
    require_entries(np.isin(values, np.arange(-1, model.num_states)), path, "states", rule)
    return path.with_values(values.astype(int))


def _stay_probabilities(model: HMM, longest: int) -> Float[np.ndarray, "K longest"]:
    if isinstance(model.transition, SemiMarkov):
        return np.asarray(model.transition.stay_probabilities(longest))
    staying = np.diagonal(np.asarray(model.chain.transition))[:, None]
    return (1 - staying) * staying ** np.arange(longest)


def _observed(
    states: Int[np.ndarray, " N"],
    since: Float[np.ndarray, " N"],
    subject: Int[np.ndarray, " N"],
    grid: Float[np.ndarray, " G"],
    size: int,
) -> Float[np.ndarray, "G K"]:
    """The first shares, moved on by the changes among those who are still followed."""
    slot = np.searchsorted(grid, since).clip(max=len(grid) - 1)
    same = subject[1:] == subject[:-1]
    before, after, begin, end = (x[same] for x in (states[:-1], states[1:], slot[:-1], slot[1:]))
    # A subject is at risk in the state of one visit until the slot of the next.
    at_risk, moves = np.zeros((len(grid) + 1, size)), np.zeros((len(grid), size, size))
    np.add.at(at_risk, (np.minimum(begin + 1, end), before), 1)
    np.add.at(at_risk, (end + 1, before), -1)
    np.add.at(moves, (end, before, after), before != after)
    moves /= np.cumsum(at_risk, 0)[:-1, :, None].clip(1)
    first = np.bincount(states[np.append(True, ~same)], minlength=size)
    shares = [first / first.sum()]
    for chances in moves:
        shares.append(shares[-1] * (1 - chances.sum(1)) + shares[-1] @ chances)
    return np.array(shares[1:])


def _legend(ax: Axes, model: HMM, names: Sequence | None, kinds: dict) -> Axes:
    colours = [patches.Patch(color=colour) for colour in state_colours(model.num_states)]
    labels = state_names(names, model.num_states, "state ")
    return side_legend(ax, [*colours, *kinds.values()], [*labels, *kinds])
