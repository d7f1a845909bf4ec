"""GLM's calls as a grammar. 4.5 and 4.6 put a newline between the pieces."""

from ..conversation import Json
from .base import Token, literal
from .pairs import pairs_rule
from .unread import marker

CALL, END_CALL = marker("<tool_call>"), marker("</tool_call>")
KEY, END_KEY = marker("<arg_key>"), marker("</arg_key>")
VALUE, END_VALUE = marker("<arg_value>"), marker("</arg_value>")
GAP = '"\\n"?'


def calls_rule(may_repeat: bool, token: Token) -> str:
    return f"calls: call {f'({GAP} call)*' * may_repeat}\ncall: {token(CALL)} tool {token(END_CALL)}"


def tool_rule(rule: str, name: str, schema: Json | None, token: Token) -> str:
    def pair(key: str | None, kind: str, value: str) -> str:
        named = "TEXT" if key is None else literal(key)
        return f"{token(KEY)} {named} {token(END_KEY)} {GAP} {token(VALUE)} {value} {token(END_VALUE)} {GAP}"

    if schema is None:
        return f"{rule}: {literal(name)} {GAP} ({pair(None, '', 'TEXT?')})*"
    return pairs_rule(rule, f"{literal(name)} {GAP}", schema, pair, is_typed=False)
