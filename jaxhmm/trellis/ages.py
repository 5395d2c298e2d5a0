"""How many ages of a stay a semi-Markov chain's message holds.

A pass reports if its stays outgrow them. A plain call then runs again with twice as many, until it
has as many as the longest sequence has steps. A program that Python cannot look into holds passes
of a few sizes, and goes on to the next by itself.
"""

import dataclasses

from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.model import AbstractTrellis

# The most that a traced program prepares for, since it must reserve their memory.
MOST_TRACED = 2**14
# The first size where the law of a stay is traced, and the factor from each size to the next.
_UNKNOWN, _FACTOR = 128, 8


def first_ages(model: AbstractTrellis, steps: int) -> Ages | None:
    """For a known model, on sequences of up to so many steps. A Markov chain has none."""
    if (stays := model.stay_lengths()) is None:
        return None
    enough = rounded(min(steps + stays.spent, stays.longest))
    count = min(rounded(stays.usual or _UNKNOWN), enough)
    return Ages((count,), stays.laws, enough)


def all_ages(model: AbstractTrellis, steps: int) -> Ages | None:
    """For a program that must find enough by itself."""
    if (first := first_ages(model, steps)) is None:
        return None
    stays, (count,) = model.stay_lengths(), first.counts
    assert stays is not None
    # A filter that is resumed returns as many ages as it was given.
    most = min(first.enough, stays.spent or max(MOST_TRACED, count))
    # A further size would save less time than it takes to compile.
    counts = [most] if most <= 2 * count else [count, most]
    if most > 4 * _FACTOR * count:
        counts.insert(1, _FACTOR * count)
    return dataclasses.replace(first, counts=tuple(counts))


def doubled(ages: Ages) -> Ages:
    return dataclasses.replace(ages, counts=(min(2 * ages.counts[0], ages.enough),))


def rounded(count: float) -> int:
    """One of 16, 32, 48, 64, 96, 128, ..., so that many models share a program."""
    power = 1 << (max(int(count), 16) - 1).bit_length()
    return power * 3 // 4 if 32 < count <= power * 3 // 4 else power
