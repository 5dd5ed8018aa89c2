"""Migrations that let a database refuse the transactions of a holder that has lost its lock.

Run one of them once. Then begin each transaction with `SELECT batchlock_fence(%s)`, or in MySQL
with `CALL batchlock_fence(%s)`, and pass it `held.fence_token()`. Under autocommit it protects
nothing.
"""

from ._native import MYSQL, POSTGRES

__all__ = ["MYSQL", "POSTGRES"]
