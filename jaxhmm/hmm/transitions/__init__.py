"""Transitions and initial laws that depend on covariates, and the base class for your own."""

from jaxhmm.hmm.initial import LogisticInitial
from jaxhmm.hmm.transitions.base import AbstractTransition
from jaxhmm.hmm.transitions.logistic import Logistic

__all__ = ["AbstractTransition", "Logistic", "LogisticInitial"]
