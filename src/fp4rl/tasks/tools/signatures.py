"""A typed function as the model is told of it, and the model's arguments as the function takes them.

The schemas are those of transformers' get_json_schema, which is slow to import and refuses a function whose
docstring leaves out an argument.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from fp4rl.errors import UsageError

_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True)
_CHOICES = re.compile(r"(?i)\(choices:\s*(.*?)\)$")
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
_CONTAINERS = (list, tuple, dict, typing.Union, types.UnionType)


def _plain(schema: Any, definitions: Mapping[str, Any], depth: int = 0) -> Any:
    """Pydantic's schema in the words of transformers, which are what models were trained on."""
    if "$ref" in schema:
        # A type that contains itself must end somewhere.
        if depth >= len(definitions):
            return {"type": "object"}
        name = schema["$ref"].rpartition("/")[2]
        return _plain(definitions[name], definitions, depth + 1)
    if "anyOf" in schema:
        return _plain_union(schema["anyOf"], definitions, depth)
    # The order of the keys shows in the prompt: the type comes first, and what a container holds comes last.
    plain = {"type": schema["type"]} if "type" in schema else {}
    if "const" in schema or "enum" in schema:
        values = schema.get("enum") or [schema["const"]]
        kinds = list(dict.fromkeys(_JSON_TYPES.get(type(value), "array") for value in values))
        plain = {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": values}
    plain |= {key: value for key, value in schema.items() if key not in ("title", "$defs", "const")}
    if "prefixItems" in schema:
        plain = {key: value for key, value in plain.items() if key not in ("minItems", "maxItems")}
        plain["prefixItems"] = [_plain(entry, definitions, depth) for entry in schema["prefixItems"]]
    for key in ("items", "additionalProperties"):
        inner = plain.pop(key, None)
        if isinstance(inner, dict) and inner:
            plain[key] = _plain(inner, definitions, depth)
    if "properties" in plain:
        plain["properties"] = {name: _plain(p, definitions, depth) for name, p in plain["properties"].items()}
    return plain


def _plain_union(members: list[Any], definitions: Mapping[str, Any], depth: int) -> dict[str, Any]:
    kinds = [_plain(member, definitions, depth) for member in members if member != {"type": "null"}]
    if len(kinds) == 1:
        union = kinds[0]
    elif kinds and all(list(kind) == ["type"] for kind in kinds):
        union = {"type": sorted(kind["type"] for kind in kinds)}
    else:
        union = {"anyOf": kinds}
    if len(kinds) < len(members):
        union["nullable"] = True
    return dict(union)


def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(hint, config=_LENIENT)
    except pydantic.PydanticUserError:
        # A model or a dataclass has a configuration of its own.
        return pydantic.TypeAdapter(hint)


def _schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema()
    return dict(_plain(schema, schema.get("$defs", {})))


def _is_plain(hint: Any) -> bool:
    """Whether transformers can describe a type. It says nothing of a result that it cannot describe."""
    origin = typing.get_origin(hint)
    if origin in _CONTAINERS:
        return all(map(_is_plain, typing.get_args(hint)))
    is_enum = isinstance(hint, enum.EnumType)
    return origin is typing.Literal or is_enum or hint in (*_JSON_TYPES, *_CONTAINERS, Any)


def _field(hint: Any, parameter: inspect.Parameter) -> FieldInfo:
    """pydantic's Field may stand in the annotation, or in the default's place."""
    if parameter.default is parameter.empty:
        return FieldInfo.from_annotation(hint)
    return FieldInfo.from_annotated_attribute(hint, parameter.default)


def _constrained(field: FieldInfo) -> Any:
    """Its type, with all of its Field that bears on a value."""
    rules = pydantic.Field(
        discriminator=field.discriminator, examples=field.examples, json_schema_extra=field.json_schema_extra
    )
    return Annotated[field.annotation, *field.metadata, rules]


def _described(description: str, title: str) -> dict[str, Any]:
    """An argument's description may end in `(choices: [...])`."""
    description = " ".join(description.split())
    found = _CHOICES.search(description)
    if not found:
        return {"description": description}
    try:
        choices = json.loads(found[1])
    except ValueError:
        choices = None
    if not isinstance(choices, list):
        raise UsageError(
            f'the choices of {title} are {found[1]:.60}, but must be a JSON list, such as ["tea", "coffee"].'
        )
    return {
        "enum": [choice.strip() if isinstance(choice, str) else choice for choice in choices],
        "description": description[: found.start()].strip(),
    }


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, is_method: bool = False) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        if is_method:
            parameters = parameters[1:]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.name = name
        # A partial has neither hints nor a docstring of its own.
        inner = getattr(function, "func", function)
        for parameter in named:
            if parameter.annotation is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(
                    f"the tool {name} cannot be offered: its parameter {parameter.name} needs a type and must take "
                    "a keyword. Give it one, or start the name with an underscore if it is no tool."
                )
        try:
            hints = typing.get_type_hints(inner, include_extras=True)
            fields = {p.name: _field(hints[p.name], p) for p in named}
            self._types = {parameter: _adapter(_constrained(field)) for parameter, field in fields.items()}
            properties = {parameter: _schema(adapter) for parameter, adapter in self._types.items()}
        except (NameError, KeyError, TypeError, pydantic.PydanticUserError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise UsageError(
                f"the tool {name} cannot be offered: JSON cannot give its types. {reason}."
            ) from None
        self._required = [parameter for parameter, field in fields.items() if field.is_required()]
        # Python would give the function nothing for these, or the Field itself.
        self._field_defaults = {
            p.name: fields[p.name] for p in named if p.default is p.empty or isinstance(p.default, FieldInfo)
        }
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        documented = {each.arg_name: each.description for each in docstring.params}
        for argument, field in fields.items():
            if text := documented.get(argument) or field.description:
                properties[argument] |= _described(text, f"{name}'s argument {argument}")
        arguments: dict[str, Any] = {"type": "object", "properties": properties}
        if self._required:
            arguments["required"] = self._required
        description = (docstring.description or "").strip()
        self.schema: dict[str, Any] = {"name": name, "description": description, "parameters": arguments}
        if "return" in hints and _is_plain(hints["return"]):
            self.schema["return"] = _schema(_adapter(hints["return"]))
            if docstring.returns:
                self.schema["return"]["description"] = docstring.returns.description

    def converted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises a ValueError with what the model should be told."""
        if unknown := [name for name in arguments if name not in self._types]:
            raise ValueError(
                f"{self.name} has no argument {unknown[0]}. It takes: {', '.join(self._types) or 'none'}."
            )
        if missing := [name for name in self._required if name not in arguments]:
            raise ValueError(f"{self.name} needs the argument {missing[0]}.")
        values = {}
        for name, value in arguments.items():
            try:
                values[name] = self._types[name].validate_python(value)
            except pydantic.ValidationError as error:
                raise ValueError(
                    f"The argument {name} of {self.name} is wrong: {error.errors()[0]['msg']}."
                ) from None
        for name, field in self._field_defaults.items():
            if name not in values:
                values[name] = field.get_default(call_default_factory=True)
        return values
