from hypothesis import given
from hypothesis import strategies as st

from cipr.core.normalize import on_cycles

NODES = "abcdefg"
SOME = st.lists(st.sampled_from(NODES), max_size=3)


def reached(starts, graph):
    found = set(starts)
    for _ in graph:
        found |= {child for node in found for child in graph[node]}
    return found


@given(st.fixed_dictionaries(dict.fromkeys(NODES, SOME)), SOME)
def test_it_agrees_with_a_search_from_each_node(graph, starts):
    expected = {node for node in reached(starts, graph) if node in reached(graph[node], graph)}
    assert on_cycles(starts, graph.__getitem__) == expected
