"""What follows from the graph of possible moves alone. Each costs O(K²), on the host."""

import numpy as np
from jaxtyping import Bool
from scipy.sparse import csgraph, csr_array


def communicating_classes(moves: Bool[np.ndarray, "K K"]) -> Bool[np.ndarray, "C K"]:
    """The members of each class, in the order of their lowest states."""
    if moves.all():
        return np.ones((1, len(moves)), bool)
    _, component = csgraph.connected_components(csr_array(moves), connection="strong")
    lowest = np.sort(np.unique(component, return_index=True)[1])
    return component[lowest, None] == component[None]


def recurrent_classes(moves: Bool[np.ndarray, "K K"]) -> Bool[np.ndarray, "C K"]:
    """The communicating classes that no move leaves."""
    members = communicating_classes(moves)
    if len(members) == 1:
        return members
    home = members.argmax(0)
    exits = (moves & (home[:, None] != home[None])).any(1)
    return members[~(members & exits[None]).any(1)]


def period(moves: Bool[np.ndarray, "K K"], members: Bool[np.ndarray, " K"]) -> int:
    """The greatest common divisor of the return times within one recurrent class."""
    if moves.diagonal()[members].any():
        return 1
    moves = moves[np.ix_(members, members)]
    depth = csgraph.shortest_path(csr_array(moves), unweighted=True, indices=0).astype(int)
    source, destination = np.nonzero(moves)
    # Each move offers a second route to its destination; the period divides the difference.
    return int(np.gcd.reduce(depth[source] + 1 - depth[destination]))
