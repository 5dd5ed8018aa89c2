"""`Locker.locked`: wraps a function in a block whose keys come from its arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from . import _input
from ._errors import InvalidInput
from ._records import Permit
from ._request import Request
from ._templates import Template


class Decorator:
    """The arguments of `locked`. `lock` is the locker's method."""

    def __init__(
        self,
        lock: Callable[..., Request],
        keys: tuple[object, ...],
        shared: object,
        permits: object,
        options: dict[str, Any],
    ) -> None:
        if any(callable(key) for key in keys):
            raise InvalidInput('locked needs templates, as in @locker.locked("order:{id}")')
        most = _input.DEFAULT_MAX_KEYS
        self._lock, self._options = lock, options
        self._keys = [text for key in keys for text in _input.keys("keys", key, most)]
        self._shared = _input.keys("shared", shared, most)
        self._permits = _input.permits(permits, most)
        templates = [*self._keys, *self._shared, *(permit[0] for permit in self._permits)]
        if not templates:
            raise InvalidInput("locked has no keys, so it would lock nothing; name a key")
        if "" in templates:
            raise InvalidInput("a key is empty; each key needs at least 1 byte")

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        _check_kind(function)
        request_for = self._requests_of(function)

        @functools.wraps(function)
        async def locked_async(*args: Any, **kwargs: Any) -> Any:
            async with request_for(args, kwargs):
                return await function(*args, **kwargs)

        @functools.wraps(function)
        def locked_plain(*args: Any, **kwargs: Any) -> Any:
            with request_for(args, kwargs):
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result.close()
                raise InvalidInput(
                    f"{_name(function)} returned a coroutine, which would run after the release; "
                    "put @locked directly on the `async def`"
                )
            return result

        return locked_async if inspect.iscoroutinefunction(function) else locked_plain

    def _requests_of(
        self, function: Callable[..., Any]
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Request]:
        """Checks the templates, and returns what makes the request for a call's arguments."""
        signature = inspect.signature(function)
        keys = [Template(text, signature.parameters) for text in self._keys]
        shared = [Template(text, signature.parameters) for text in self._shared]
        permits = [(_one_text("a permit", key, signature), terms) for key, *terms in self._permits]
        default_label = _name(function).replace("{", "{{").replace("}", "}}")
        label = _one_text("a label", self._options.get("label", default_label), signature)

        def request_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()

            def fill(*templates: Template) -> Iterator[str]:
                return (text for template in templates for text in template.fill(bound.arguments))

            return self._lock(
                fill(*keys),
                shared=fill(*shared),
                permits=[Permit(next(fill(key)), *terms) for key, terms in permits],  # type: ignore[arg-type]
                **{**self._options, "label": next(fill(label))},
            )

        return request_for


def _check_kind(function: object) -> None:
    if isinstance(function, (staticmethod, classmethod, property)):
        raise InvalidInput(f"put @locked below @{type(function).__name__}, directly on the `def`")
    if not callable(function) or isinstance(function, type):
        raise _input.wrong("what @locked decorates", function, "a function")
    for layer in function, inspect.unwrap(function):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise InvalidInput(
                f"{_name(function)} is a generator, so its body would run after the release; "
                "lock in the code that iterates it"
            )


def _one_text(what: str, text: str, signature: inspect.Signature) -> Template:
    template = Template(text, signature.parameters)
    if template.names_a_list:
        raise InvalidInput(f"{what} is one text, but {text!r} gives one for each element of a list")
    return template


def _name(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"
