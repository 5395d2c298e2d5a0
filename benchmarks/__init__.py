"""Timings of jaxhmm's public calls beside its peers: `python -m benchmarks --help`."""
