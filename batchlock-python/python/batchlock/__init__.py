"""Lock a batch of keys in Redis, against other Python and Rust processes.

```python
locker = batchlock.Locker("redis://127.0.0.1")

with locker.lock(["account:1", "account:2"]) as held:  # or `async with`
    ...
```

The whole batch is taken at once or not at all, renewed while the block runs, and released however
the block ends. Waiters are served in order, across processes.
"""

from . import _native, sql
from ._errors import Busy, Closed, Error, InvalidInput, Lost, NotConfigured, Rejected, Unavailable
from ._locker import Locker
from ._records import Holder, Permit, Stats
from ._request import Held, Request

__all__ = [
    "Busy",
    "Closed",
    "Error",
    "Held",
    "Holder",
    "InvalidInput",
    "Locker",
    "Lost",
    "NotConfigured",
    "Permit",
    "Rejected",
    "Request",
    "Stats",
    "Unavailable",
    "sql",
]

# Dropping a hook frees every key, so a reload of this module must not replace the first one.
if not hasattr(_native, "exit_hook"):
    _native.exit_hook = _native.ExitHook()
