"""Fast, exact, differentiable Markov models in JAX."""

from jaxhmm import emissions, results, trellis
from jaxhmm.chain import MarkovChain, fit_chain
from jaxhmm.core.labels import Labels
from jaxhmm.core.names import mask, unconstrained
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.windows import Windows
from jaxhmm.fitting import Fit, Prior, compare_states, fit, fit_em, fit_gradient
from jaxhmm.hmm import HMM, segments, transitions
from jaxhmm.statespace import (
    ULA,
    Accelerated,
    BlockHMC,
    Draws,
    GradientDescent,
    Newton,
    StateSpaceModel,
    bin_spikes,
    dynamics,
    laplace,
    map_path,
    observations,
    sample_paths,
    theory,
)
from jaxhmm.storage import load, save
from jaxhmm.streams import PathStream
from jaxhmm.trellis import Associative, Sequential

# fmt: off
__all__ = [  # noqa: RUF022
    # Data
    "Sequences", "Labels", "bin_spikes",
    # Finite chains and discrete hidden states
    "MarkovChain", "fit_chain", "HMM", "emissions", "transitions", "trellis", "segments",
    # Continuous hidden states
    "StateSpaceModel", "dynamics", "observations", "theory",
    "map_path", "laplace", "PathStream", "GradientDescent", "Accelerated", "Newton",
    "sample_paths", "ULA", "BlockHMC", "Draws",
    # Schedules
    "Sequential", "Associative", "Windows",
    # Fitting and saving
    "fit", "fit_em", "fit_gradient", "compare_states", "Fit", "Prior", "save", "load",
    # Training with optax
    "unconstrained", "mask",
    # The types of results
    "results",
]
# fmt: on
