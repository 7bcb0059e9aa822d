"""Random damage to nested dicts and lists."""

import copy

import torch
from hypothesis import strategies as st

JUNK = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 50),
    st.just(2**70),
    st.floats(),
    st.text(max_size=3),
    st.just([]),
    st.just({}),
    st.just([1, "a"]),
)
STATE_JUNK = JUNK | st.sampled_from([torch.zeros(2), torch.tensor(1), b"1", (0,), {0}, {"a": 1}, [[]], [{}]])


def _paths(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*path, key)
        yield from _paths(item, (*path, key))


@st.composite
def damaged(draw, original, junk=JUNK):
    result = holder = copy.deepcopy(original)
    *parents, key = draw(st.sampled_from(list(_paths(result))))
    for parent in parents:
        holder = holder[parent]
    action = draw(st.sampled_from(["replace", "replace", "delete", "nudge"]))
    if action == "delete":
        del holder[key]
    elif action == "nudge" and isinstance(holder[key], int | torch.Tensor):
        holder[key] = holder[key] + 1
    else:
        holder[key] = draw(junk)
    return result
