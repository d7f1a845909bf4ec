"""What a request says its answer must be: JSON of a schema, a match of a pattern, a choice, or a grammar's sentence."""

from typing import Any, NamedTuple

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from .conversation import Json
from .errors import InvalidRequest
from .fields import decode_json
from .references import check_references
from .sampling import Sampling
from .syntax.base import json_rule, literal

MAX_SCHEMA_BYTES = 2**20
KINDS = ("json", "json_object", "regex", "choice", "grammar")


class Answer(NamedTuple):
    rule: str  # in Lark
    param: str
    is_json: bool  # and so may follow blanks


def answer_of(sampling: Sampling) -> Answer | None:
    schema, given = schema_of(sampling.response_format), sampling.structured_outputs or {}
    for name in ("structural_tag", "disable_additional_properties"):
        if given.get(name):
            raise InvalidRequest(f"structured_outputs.{name} is not supported by this server.", "structured_outputs")
    asked = [(kind, given[kind]) for kind in KINDS if given.get(kind) not in (None, False)]
    if len(asked) > 1:
        raise InvalidRequest(f"Only one of {', '.join(KINDS)} can constrain a reply.", "structured_outputs")
    if not asked and schema is None:
        return None
    is_same = schema == given.get("json") or (schema == {"type": "object"} and asked[:1] and "json" in asked[0][0])
    if asked and schema is not None and not is_same:
        raise InvalidRequest("response_format and structured_outputs cannot both constrain a reply.", "response_format")
    param, (kind, value) = ("structured_outputs", asked[0]) if asked else ("response_format", ("json", schema))
    check_size(value, param)
    try:
        return Answer(_rule(kind, value, given.get("whitespace_pattern"), param), param, kind.startswith("json"))
    except InvalidRequest:
        raise
    except Exception as error:  # llguidance's reader of EBNF raises no narrower one
        raise InvalidRequest(f"{param} cannot be enforced: {error}", param) from error


def check_size(schema: Any, param: str) -> None:
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise InvalidRequest(f"The schema in {param} is over the limit of {MAX_SCHEMA_BYTES // 2**20} MiB.", param)


def _rule(kind: str, value: Any, blanks: str | None, param: str) -> str:
    match kind, decode_json(value) if kind == "json" and isinstance(value, str) else value:
        case "json", dict(schema):
            check_references(schema, param)
            return json_rule(schema, blanks=blanks)
        case "json_object", True:
            return json_rule({"type": "object"}, blanks=blanks)
        case "regex", str(pattern):
            return f"/(?:{regex_to_lark(pattern, '')})/"
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return " | ".join(map(literal, value))
        case "grammar", str(grammar):
            return f"%lark {{\n{any_to_lark(grammar)}\n}}"
        case _:
            raise ValueError("json takes a schema, regex and grammar a text, and choice a list of texts.")


def schema_of(response_format: Json | None) -> Json | None:
    """OpenAI wraps the schema, and Workers AI's clients send it bare."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "json_schema": dict(schema)} if (
            not schema.keys() & {"name", "schema"} or "type" in schema
        ):
            return schema
        case _:
            raise InvalidRequest(
                "response_format must be text, json_object, or json_schema with a schema.", "response_format"
            )
