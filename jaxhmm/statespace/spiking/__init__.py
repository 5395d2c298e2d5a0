"""Spike trains: binning, and the mathematics of coupled groups."""
