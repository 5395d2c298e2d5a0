"""Answers found without the library: by enumeration, and by plain float64 recursions."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp


def logs(initial, transition, steps):
    """The logs of the start, and of the matrix for the move into each step."""
    size = len(initial)
    with np.errstate(divide="ignore"):
        return np.log(initial), np.broadcast_to(np.log(transition), (steps, size, size))


def path_score(initial, transition, scores, path):
    start, moves = logs(initial, transition, len(scores))
    path, times = np.asarray(path), np.arange(len(scores))
    return start[path[0]] + moves[times[1:], path[:-1], path[1:]].sum() + scores[times, path].sum()


def enumerate_paths(initial, transition, scores):
    """Every path, and its log joint probability."""
    paths = np.array(list(itertools.product(range(len(initial)), repeat=len(scores))))
    return paths, np.array([path_score(initial, transition, scores, path) for path in paths])


def recursions(initial, transition, scores):
    start, moves = logs(initial, transition, len(scores))
    alpha, beta = np.zeros((2, *scores.shape))
    alpha[0] = best = start + scores[0]
    for t in range(1, len(scores)):
        alpha[t] = np.logaddexp.reduce(alpha[t - 1][:, None] + moves[t]) + scores[t]
        best = (best[:, None] + moves[t]).max(0) + scores[t]
        beta[-t - 1] = np.logaddexp.reduce(moves[-t] + scores[-t] + beta[-t], axis=1)
    total = logsumexp(alpha[-1])
    pairs = alpha[:-1, :, None] + moves[1:] + (scores + beta)[1:, None]
    return SimpleNamespace(
        log_likelihood=total,
        filtered=np.exp(alpha - logsumexp(alpha, 1, keepdims=True)),
        smoothed=np.exp(alpha + beta - total),
        pairs=np.exp(pairs - total),
        best=best.max(),
    )
