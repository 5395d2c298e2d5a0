"""The MAP path and what follows from it: its error, its stream and Laplace's approximation."""
