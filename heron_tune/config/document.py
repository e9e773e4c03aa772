"""JSON or YAML text to dictionaries, lists and strings.

Numbers stay as they were spelt. Whoever knows what a value means reads it, so "1024" and 1024.0 are
alike, and YAML cannot turn a case named `no` into False.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import yaml

from heron_tune.schedules.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 200_000  # with YAML's aliases written out

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = r"(?://|#)[^\n]*+|/\*(?:[^*]|\*(?!/))*+(?:\*/)?"
_STRING_OR_COMMENT = re.compile(f"({_STRING}?)|{_COMMENT}")
_TRAILING_COMMA = re.compile(rf"({_STRING}?)|,(?=\s*+[\]}}])")
_PASTED = re.compile("[\u00a0\u200b\u2018\u2019\u201c-\u201e\u2212\u3000\u3001\uff01-\uff5e]")
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"it holds more than the limit of {MAX_VALUES:,} values, counting each alias in full"


def parse_document(text: str, is_yaml: bool) -> Any:
    bare = _STRING_OR_COMMENT.sub(lambda found: found[1] or _blank(found[0]), text)
    if bare.lstrip().startswith(("{", "[")) and not is_yaml:
        return _parse_json(_TRAILING_COMMA.sub(lambda found: found[1] or " ", bare))
    return _parse_yaml(text)


def pasted_character(text: str) -> str | None:
    """Names the first character outside strings that only looks like punctuation or a space."""
    bare = _STRING_OR_COMMENT.sub(lambda found: _blank(found[0]), text)
    if not (found := _PASTED.search(bare)):
        return None
    line = bare.count("\n", 0, found.start()) + 1
    return f"line {line} has {found[0]} ({unicodedata.name(found[0]).lower()}); retype it in ASCII"


def _blank(text: str) -> str:
    """As many lines, so that messages still give the right one."""
    return "\n" * text.count("\n") or " " * len(text)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"duplicate name {key!r:.80}")
        mapping[key] = value
    return mapping


def _parse_json(text: str) -> Any:
    depth = 0
    for bracket in re.finditer(rf"{_STRING}?|([\[{{])|([\]}}])", text):
        depth += bool(bracket[1]) - bool(bracket[2])
        if depth > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None


def _parse_yaml(text: str) -> Any:
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, _YAML_LOADER)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > MAX_VALUES:
                raise InputError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        root = yaml.compose(text, _YAML_LOADER)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, at {text[mark.index : mark.index + 12]!r}: " if mark else ""
        raise InputError(f"{place}not valid JSON or YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"not valid JSON or YAML: {str(error).splitlines()[0]}") from None
    return root and _Expander().value(root, 0)


class _Expander:
    """YAML's nodes as plain values, within the limits: a few aliases can stand for billions."""

    def __init__(self) -> None:
        self._count = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise InputError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise InputError(f"line {node.start_mark.line + 1}: a key must be a plain name")
        mapping = _unique((key.value, self.value(item, depth + 1)) for key, item in node.value)
        return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping
