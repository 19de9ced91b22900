import dataclasses
from typing import Literal

import pytest

from fp4rl.tasks.tools.signatures import Signature


def search(query: str, sites: list[str], order: Literal["new", "best"], limit: int | None = None) -> str:
    """Searches the web.

    It may be slow.

    Args:
        query: What to look
            for.
        sites: Where.
        order: How to sort.
        limit: The most results.

    Returns:
        The results.
    """


def scale(weights: dict[str, float], factor: int | float, is_exact: bool = False):
    """Scales.

    Args:
        weights: By name.
        factor: By how much.
        is_exact: Whether to round.
    """


@pytest.mark.parametrize("function", [search, scale])
def test_a_schema_is_the_one_that_transformers_writes(function):
    from transformers.utils import get_json_schema

    assert Signature(function, function.__name__).schema == get_json_schema(function)["function"]


@dataclasses.dataclass
class Node:
    value: int
    children: "list[Node]"


def test_arguments_arrive_as_their_types_even_without_a_docstring():
    def depth(tree: Node, label: str): ...

    signature = Signature(depth, "depth")
    assert signature.schema["parameters"]["properties"]["tree"]["required"] == ["value", "children"]
    given = {"tree": {"value": "1", "children": [{"value": 2, "children": []}]}, "label": 3}
    assert signature.converted(given) == {"tree": Node(1, [Node(2, [])]), "label": "3"}
