import dataclasses
import enum
import json
from typing import Annotated, Literal

import pytest
from pydantic import Field

from fp4rl.errors import UsageError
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


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


def order(
    drink: str, size: Size, table: tuple[int, str], sugar: Literal[1, "no"], cup: Literal["own"]
) -> list[str]:
    """Orders.

    Args:
        drink: Which. (choices: ["tea", "coffee"])
        size: How large.
        table: Where.
        sugar: How much.
        cup: Whose.

    Returns:
        The order's lines.
    """


def prices() -> dict[str, float] | None:
    """Lists them."""


def pay() -> None:
    """Pays."""


def bill() -> "list[Node]":
    """Returns what JSON has no type for."""


@pytest.mark.parametrize("function", [search, scale, order, prices, pay, bill])
def test_a_schema_is_the_one_that_transformers_writes(function):
    from transformers.utils import get_json_schema

    # As text, because the order of the keys shows in the prompt.
    ours = json.dumps(Signature(function, function.__name__).schema)
    assert ours == json.dumps(get_json_schema(function)["function"])


def test_choices_that_are_no_list_are_refused():
    def pour(drink: str):
        """Pours.

        Args:
            drink: Which. (choices: tea, coffee)
        """

    with pytest.raises(UsageError, match="pour's argument drink are tea, coffee, but must be a JSON list"):
        Signature(pour, "pour")


def test_a_field_gives_a_description_a_default_and_limits():
    def convert(
        digits: Annotated[int | None, Field(default=2, description="To keep.")],
        amount: float = Field(description="How much.", gt=0),
        unit: str = Field(default="km"),
        notes: list[str] = Field(default_factory=list),  # noqa: B008
        exact: bool = False,
    ): ...

    signature = Signature(convert, "convert")
    parameters = signature.schema["parameters"]
    assert parameters["required"] == ["amount"]
    assert parameters["properties"]["amount"] == {
        "type": "number",
        "exclusiveMinimum": 0,
        "description": "How much.",
    }
    assert parameters["properties"]["digits"] == {
        "type": "integer",
        "nullable": True,
        "description": "To keep.",
    }
    assert signature.converted({"amount": 3}) == {"amount": 3.0, "unit": "km", "notes": [], "digits": 2}
    with pytest.raises(ValueError, match="needs the argument amount"):
        signature.converted({})
    with pytest.raises(ValueError, match="greater than 0"):
        signature.converted({"amount": -1})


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
