"""Draws the README's two pictures from simulated data: `python docs/draw_images.py`."""

from pathlib import Path

import jax

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, plot


def discrete(key):
    moves = [[0.97, 0.02, 0.01], [0.03, 0.94, 0.03], [0.02, 0.04, 0.94]]
    _, y = jh.HMM([1, 0, 0], moves, emissions.Poisson([3.0, 12.0, 25.0])).sample(key, 500)
    hmm = jh.fit(y, emissions.Poisson, num_states=3, key=key).model
    names = [f"rate {rate:.1f}" for rate in hmm.emission.rate]
    ax = plot.states(y, hmm.viterbi(y).states, names=names)
    ax.set_ylabel("count")
    return ax


def continuous(key):
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.98, 0.04), observations.Poisson(0.5))
    x, y = model.sample(key, 500)
    samples = jh.sample_paths(model, y, jax.random.fold_in(key, 1))
    ax = plot.path(samples.mean, samples.std, truth=x, label="posterior mean")
    ax.set_ylabel("hidden log rate")
    return ax


if __name__ == "__main__":
    for draw in (discrete, continuous):
        figure = draw(jax.random.key(0)).figure
        figure.set_size_inches(8, 2.2)
        figure.savefig(Path(__file__).parent / "images" / f"{draw.__name__}.png", dpi=110)
