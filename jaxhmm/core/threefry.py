"""Random bits as an elementwise formula of their counters, which XLA fuses and vectorises."""

import numpy as np
from jaxtyping import Array, UInt32

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
# Threefry-2x32 passes BigCrush from 13 rounds on (Salmon, Moraes, Dror and Shaw, 2011).
_ROUNDS = 13


def threefry(key: Words, counter: Words, rounds: int = _ROUNDS) -> Words:
    """The Threefry-2x32 bijection, unrolled. JAX's own is a loop on the CPU, and does not fuse."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    first, second = counter[0] + key[0], counter[1] + key[1]
    for index in range(rounds):
        shift = _ROTATIONS[index % 8]
        first = first + second
        second = (second << shift | second >> (32 - shift)) ^ first
        if index % 4 == 3:
            turn = index // 4 + 1
            first = first + schedule[turn % 3]
            second = second + (schedule[(turn + 1) % 3] + turn)
    return first, second
