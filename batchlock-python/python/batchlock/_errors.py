"""The exceptions. The native module makes them by name, and sets their attributes."""

from typing import Any

from ._records import Holder


class Error(Exception):
    """Why a call failed. Catch one of its subclasses; the message is for people."""

    key: str | None = None
    """The key that was busy or lost, or that was named in a mode that cannot be used."""
    is_deadlock: bool = False
    """Whether a `Busy` request was waiting for itself, so that no longer wait would have helped."""
    retry_after: float | None = None
    """If a rate limit refused the request, the seconds until it has room."""
    _holder: dict[str, Any] | None = None

    @property
    def holder(self) -> Holder | None:
        """One of those who hold the key, for `Busy`."""
        return None if self._holder is None else Holder(**self._holder)


class Busy(Error):
    """A key was still taken when the wait ended, or the request was failed to break a deadlock."""


class Lost(Error):
    """The lock ended early. The body may have done all, some or none of its work."""


class Unavailable(Error):
    """Redis gave no usable answer in time."""


class Rejected(Error):
    """Redis said no: a wrong password, an ACL rule, or no memory left."""


class InvalidInput(Error, ValueError, TypeError):
    """A key, option, template, ticket or URL has a wrong value or type. Nothing was written."""


class NotConfigured(Error):
    """The global locker was not set. Only Rust has one, so Python never raises this."""


class Closed(Error):
    """The locker was closed."""
