"""Checks of a mixture's order."""

import numpy as np


def sources_of(order, sizes):
    return np.searchsorted(np.cumsum(sizes), order, side="right")


def check_passes(order, sizes):
    order = np.array(order)
    for source, size in enumerate(sizes):
        drawn = order[sources_of(order, sizes) == source]
        passes = [tuple(drawn[at : at + size]) for at in range(0, len(drawn), size)]
        assert all(len(set(one)) == len(one) for one in passes) and len(set(passes)) == len(passes)
