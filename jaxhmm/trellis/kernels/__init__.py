"""The mathematics of the trellis, as pure functions of arrays and a static `Plan`.

Arrays have states first and time last, so that XLA vectorises over time.
"""
