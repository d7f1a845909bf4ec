"""Tools as the TypeScript that Kimi K2.5 and later were trained on.

The publisher's code gives up on some schemas, such as a bare `oneOf`. Those are written here as nearly as can be.
"""

import json
from typing import Any

from ..conversation import Json

LIMITS = {"string": ("maxLength", "minLength", "pattern"), "array": ("maxItems", "minItems")}
LIMITS |= dict.fromkeys(["number", "integer"], ("maximum", "minimum"))
LISTED_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
STEP = "  "


def declare(tools: list[Json]) -> str:
    functions = "".join(_function(tool["function"]) for tool in tools)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Json) -> str:
    schema, text = function.get("parameters") or {}, ""
    taken = _object(schema, "")
    if '"$ref": "#"' in json.dumps(schema):
        text, taken = f"interface parameters {_object(schema, '', sort=False)}\n", "parameters"
    for name, defined in (_mapping(schema, "$defs") | _mapping(schema, "definitions")).items():
        text += f"{_comment(_get(defined, 'description'), '')}interface {name} {_type(defined, '')}\n"
    return f"{text}{_comment(function.get('description'), '')}type {function['name']} = (_: {taken}) => any;\n"


def _type(schema: Any, indent: str) -> str:
    match schema:
        case False:
            return "null"
        case {"$ref": str(reference)}:
            return "parameters" if reference == "#" else reference.rpartition("/")[2]
        case {"anyOf": list(branches)}:
            return " | ".join(_type(branch, indent) for branch in branches)
        case {"enum": list(values)}:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
        case {"type": list(names)}:
            return " | ".join(LISTED_TYPES.get(name, name) for name in map(str, names))
        case {"type": "object"}:
            return _object(schema, indent)
        case {"type": "array"}:
            item, deeper = schema.get("items", {}), indent + STEP
            comments = _comments(item, deeper)
            return (
                f"Array<\n{comments}{deeper}{_type(item, deeper)}\n{indent}>"
                if comments
                else f"Array<{_type(item, indent)}>"
            )
        case {"type": str(name)}:
            return "number" if name == "integer" else name
        case {"const": value}:
            return _type({"enum": [value]}, indent)
        case {"oneOf": list(branches)} | {"allOf": list(branches)}:
            return (" | " if "oneOf" in schema else " & ").join(_type(branch, indent) for branch in branches)
        case {"properties": dict()}:
            return _object(schema, indent)
        case _:
            return "any"


def _object(schema: Json, indent: str, *, sort: bool = True) -> str:
    properties, deeper, fields = _mapping(schema, "properties"), indent + STEP, []
    required = set(map(str, listed)) if isinstance(listed := schema.get("required"), list) else set()
    for name in sorted(properties, key=lambda name: (name not in required, name)) if sort else properties:
        field = properties[name]
        above = _comments(field, deeper)
        if (default := _get(field, "default")) is not None:
            shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            above += f"{deeper}// Default: {shown}\n"
        fields.append(f"{above}{deeper}{name}{'' if name in required else '?'}: {_type(field, deeper)}")
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{deeper}[k: string]: {'never' if others is False else _type(others, deeper)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _comments(schema: Any, indent: str) -> str:
    text, kind = _comment(_get(schema, "description"), indent), _get(schema, "type")
    if isinstance(kind, str) and not schema.keys() & {"$ref", "anyOf", "enum"}:
        limits = ", ".join(f"{name}: {schema[name]}" for name in LIMITS.get(kind, ()) if name in schema)
        text += f"{indent}// {limits}\n" if limits else ""
    return text


def _comment(description: Any, indent: str) -> str:
    return (
        "".join(f"{indent}// {line}\n" if line else "\n" for line in str(description).split("\n"))
        if description
        else ""
    )


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _mapping(schema: Json, key: str) -> Json:
    return value if isinstance(value := schema.get(key), dict) else {}
