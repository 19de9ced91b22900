"""Calls in Qwen3-Coder's XML, whose values are bare text that only the tool's schema gives a type."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fp4rl.chat.messages import Call, Schema

FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
FORM = "<function=NAME><parameter=KEY>VALUE</parameter></function>"

_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
_VALUE_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>))")
_FUNCTION_END = re.compile(r"\s*</function>")
# The templates write these as Python does.
_CONSTANTS = {"True": True, "False": False, "None": None}


def _entry(schema: Any, key: str) -> Any:
    """A client's schema may hold anything."""
    return schema.get(key) if isinstance(schema, Mapping) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _types(schema: Any, definitions: Any) -> list[Any]:
    if reference := _entry(schema, "$ref"):
        return _types(_entry(definitions, str(reference).rpartition("/")[2]), None)
    types = [*_listed(_entry(schema, "type"))]
    if _entry(schema, "nullable"):
        types.append("null")
    if any(isinstance(choice, str) for choice in _listed(_entry(schema, "enum"))):
        types.append("string")
    for key in ("anyOf", "oneOf", "allOf"):
        for alternative in filter(None, _listed(_entry(schema, key))):
            types += _types(alternative, definitions)
    return types


def _value(text: str, types: list[Any]) -> Any:
    """What is not of its type stays text, for the tool to refuse."""
    if "string" in types:
        return None if "null" in types and text in ("None", "null") else text
    with contextlib.suppress(ValueError):
        return _CONSTANTS[text.strip()] if text.strip() in _CONSTANTS else json.loads(text)
    return text


def read_function(text: str, function: re.Match[str], tools: Sequence[Schema]) -> tuple[Call, int]:
    """The call that a match of FUNCTION opens, and where it ends."""
    name = function[1].strip()
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    properties = _entry(schemas.get(name), "properties")
    definitions = _entry(schemas.get(name), "$defs")
    arguments = {}
    place = function.end()
    while parameter := _PARAMETER.match(text, place):
        key = parameter[1].strip()
        end = _VALUE_END.search(text, parameter.end())
        if not end or "\n<parameter=" in text[parameter.end() : end.start()]:
            raise ValueError("a parameter or its function is not closed")
        written = text[parameter.end() : end.start()]
        arguments[key] = _value(written, _types(_entry(properties, key), definitions))
        place = end.end()
    closing = _FUNCTION_END.match(text, place)
    if not closing:
        raise ValueError("its function holds something other than parameters, or is not closed")
    return Call(name, arguments), closing.end()
