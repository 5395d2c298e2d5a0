"""What follows from the graph of possible transitions alone. Each costs O(K²), on the host."""

import numpy as np
from jaxtyping import Bool


def communicating_classes(edges: Bool[np.ndarray, "K K"]) -> Bool[np.ndarray, "C K"]:
    """The members of each class, in the order of their lowest states."""
    if edges.all():
        return np.ones((1, len(edges)), bool)
    from scipy.sparse import csgraph, csr_array

    _, component = csgraph.connected_components(csr_array(edges), connection="strong")
    lowest = np.sort(np.unique(component, return_index=True)[1])
    return component[lowest, None] == component[None]


def recurrent_classes(edges: Bool[np.ndarray, "K K"]) -> Bool[np.ndarray, "C K"]:
    """The communicating classes that no transition leaves."""
    members = communicating_classes(edges)
    if len(members) == 1:
        return members
    home = members.argmax(0)
    exits = (edges & (home[:, None] != home[None])).any(1)
    return members[~(members & exits[None]).any(1)]


def period(edges: Bool[np.ndarray, "K K"], members: Bool[np.ndarray, " K"]) -> int:
    """The greatest common divisor of the return times within one recurrent class."""
    if edges.diagonal()[members].any():
        return 1
    from scipy.sparse import csgraph, csr_array

    edges = edges[np.ix_(members, members)]
    depth = csgraph.shortest_path(csr_array(edges), unweighted=True, indices=0).astype(int)
    source, destination = np.nonzero(edges)
    # Each edge offers a second route to its destination; the period divides the difference.
    return int(np.gcd.reduce(depth[source] + 1 - depth[destination]))
