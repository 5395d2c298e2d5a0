"""Transitions with covariates, durations or irregular times, and the base class for your own."""

from jaxhmm.hmm.initial import LogisticInitial
from jaxhmm.hmm.transitions.base import AbstractTransition
from jaxhmm.hmm.transitions.continuous import ContinuousTime
from jaxhmm.hmm.transitions.logistic import Logistic
from jaxhmm.hmm.transitions.semi_markov import SemiMarkov

__all__ = ["AbstractTransition", "ContinuousTime", "Logistic", "LogisticInitial", "SemiMarkov"]
