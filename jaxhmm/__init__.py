"""Fast, exact, differentiable Markov models in JAX."""

from jaxhmm import emissions, trellis
from jaxhmm.chain import *
from jaxhmm.core.labels import Labels
from jaxhmm.core.sequences import Sequences
from jaxhmm.core.windows import Windows
from jaxhmm.fitting import *
from jaxhmm.hmm import *
from jaxhmm.statespace import *
from jaxhmm.storage import load, save
from jaxhmm.trellis import Associative, Sequential
