"""Key templates: `str.format` syntax, with field paths, of which one may pass through a list."""

import re
import string
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Number
from typing import Any

from . import _input
from ._errors import InvalidInput

_PLACEHOLDER = re.compile(r"(?P<path>(?!\d)\w+(?:\.\w+)*)(?P<each>\[\.\.\](?:\.\w+)*)?")

Path = tuple[str, ...]


@dataclass(frozen=True)
class _Placeholder:
    name: str
    path: Path
    """From the arguments, or from the list's element if `is_of_element`."""
    is_of_element: bool
    format_spec: str


class Template:
    def __init__(self, text: str, parameters: Collection[str]) -> None:
        self._text = _input.text("a template", text)
        self._list: Path | None = None
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise self._error(f"is malformed: {error}; write {{{{ for a literal brace") from None
        self._pieces: list[str | _Placeholder] = []
        for literal, name, format_spec, conversion in pieces:
            self._pieces.append(literal)
            if name is not None:
                if conversion or "{" in (format_spec or ""):
                    raise self._error("has a conversion or a nested field; use a `with` block")
                self._pieces.append(self._parse(name.rstrip(), format_spec or "", parameters))

    @property
    def names_a_list(self) -> bool:
        return self._list is not None

    def fill(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        """Yields one text, or one for each element of the list."""
        for element in [None] if self._list is None else self._elements(arguments, self._list):
            yield "".join(
                piece if isinstance(piece, str) else self._write(piece, arguments, element)
                for piece in self._pieces
            )

    def _parse(self, name: str, format_spec: str, parameters: Collection[str]) -> _Placeholder:
        if not (match := _PLACEHOLDER.fullmatch(name)):
            raise self._error(
                f"has {{{name}}}, which must name a parameter or its fields, as in {{id}} or "
                "{order.id}, or each element of one list, as in {ids[..]}"
            )
        path = tuple(match["path"].split("."))
        if path[0] not in parameters:
            known = ", ".join(parameters) or "none"
            raise self._error(f"names {path[0]!r}, which is no parameter; the function has {known}")
        if match["each"] is None:
            return _Placeholder(name, path, False, format_spec)
        if self._list not in (None, path):
            raise self._error("goes through two lists; give each list a template of its own")
        self._list = path
        fields = match["each"].removeprefix("[..]").split(".")[1:]
        return _Placeholder(name, tuple(fields), True, format_spec)

    def _elements(self, arguments: Mapping[str, Any], path: Path) -> Iterable[Any]:
        """An optional value counts as a list of none or one."""
        value = self._follow(arguments, path)
        if isinstance(value, Iterator):
            raise self._error("would use up an iterator before the function sees it; pass a list")
        if isinstance(value, Collection) and not isinstance(value, (str, bytes, bytearray)):
            return value
        return [] if value is None else [value]

    def _follow(self, value: Any, path: Path) -> Any:
        for field in path:
            try:
                if isinstance(value, Mapping):
                    value = value[field]
                else:
                    value = value[int(field)] if field.isdecimal() else getattr(value, field)
            except (AttributeError, LookupError, TypeError) as error:
                raise self._error(f"finds no {field!r} in a {type(value).__name__}") from error
        return value

    def _write(self, placeholder: _Placeholder, arguments: Mapping[str, Any], element: Any) -> str:
        value = self._follow(element if placeholder.is_of_element else arguments, placeholder.path)
        kind: Any = type(value)
        name = placeholder.name
        # The `repr` of a list or an object would lock a key that nobody else asks for.
        has_no_text = kind.__str__ is object.__str__ and kind.__format__ is object.__format__
        if has_no_text or isinstance(value, (bytes, bytearray)):
            raise self._error(
                f"gets a {kind.__name__} for {{{name}}}, which has no text of its own; name one of "
                f"its fields, or write {{{name}[..]}} for a list or a value that may be None"
            )
        # Such a member equals its value, so callers pass either, and would lock different keys.
        if isinstance(value, Enum) and value == value.value and f"{value}" != f"{value.value}":
            raise self._error(f"would write {value} for {{{name}}}; write {{{name}.value}}")
        # 1, 1.0 and True are equal but have three texts, and Rust writes the last two differently.
        is_fraction = isinstance(value, Number) and not isinstance(value, Integral)
        if (is_fraction or isinstance(value, bool)) and not placeholder.format_spec:
            raise self._error(
                f"gets a {kind.__name__} for {{{name}}}, so equal values could lock different "
                f"keys; pass an int, or give a format such as {{{name}:.0f}}"
            )
        try:
            return format(value, placeholder.format_spec)
        except (TypeError, ValueError) as error:
            raise self._error(f"cannot format {{{name}}}: {error}") from error

    def _error(self, what: str) -> InvalidInput:
        return InvalidInput(f"the template {self._text!r} {what}")
