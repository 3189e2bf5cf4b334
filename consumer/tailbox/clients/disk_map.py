"""A mapping in a temporary file, for state that grows with the number of aggregates."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any
lazy import sqlite3

# Below SQLite's limit on the parameters of a statement.
_PAGE_KEYS = 10_000


class DiskMap:
    """Keys are bytes. Values are integers, strings or bytes."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE items (key BLOB PRIMARY KEY, value) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def update(self, items: Mapping[bytes, Any]) -> None:
        self._database.executemany("INSERT OR REPLACE INTO items VALUES (?, ?)", items.items())

    def get(self, key: bytes) -> Any:
        """Return None for a key that is absent."""
        row = self._database.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, Any]:
        """Return the items of those keys that are present."""
        items: dict[bytes, Any] = {}
        for page in batched(set(keys), _PAGE_KEYS, strict=False):
            query = f"SELECT key, value FROM items WHERE key IN ({','.join('?' * len(page))})"
            items.update(self._database.execute(query, page))
        return items

    def iter_pages(self) -> Iterator[dict[bytes, Any]]:
        for page in batched(self._database.execute("SELECT key, value FROM items"), _PAGE_KEYS, strict=False):
            yield dict(page)
