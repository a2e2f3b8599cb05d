"""Reads and encodes a store's JSON documents, within limits on their size and nesting."""

from __future__ import annotations

import json
from typing import Any

from slabwise.formats.metadata.record import Json, broken
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged
from slabwise.storage.stores import Store

MAX_NESTING = 100
_TOO_DEEP = object()


def read_json(store: Store, key: str) -> Json | None:
    try:
        data = store.read(key, MAX_HEADER_BYTES)
        if data is None:
            return None
        document = json.loads(data.tobytes())
    except NotADirectoryError:
        return None
    except PermissionError:
        if store.refuses_absent_keys():
            return None
        raise
    except (Damaged, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise broken(store.locate(key), error) from None
    except RecursionError:
        document = _TOO_DEEP
    if document is _TOO_DEEP or _nests_too_deeply(document):
        raise broken(store.locate(key), f"it nests more than {MAX_NESTING} levels deep")
    if not isinstance(document, dict):
        raise broken(store.locate(key), "it is not a JSON object")
    return document


def encode_json(document: Json, path: str) -> bytes:
    """Raises for a document that `read_json` would refuse. Only attributes can make it so."""
    remedy = "leave some out with .with_meta(attrs=...), and save large ones as arrays"
    if _nests_too_deeply(document):
        raise ValueError(
            f"cannot save {path}, because with its attributes it nests more than {MAX_NESTING} "
            f"levels deep, which is the limit; {remedy}"
        )
    data = json.dumps(document, indent=2).encode()
    if len(data) > MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save {path}, because its attributes take {len(data):,} bytes, and the limit "
            f"is {MAX_HEADER_BYTES:,}; {remedy}"
        )
    return data


def _nests_too_deeply(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return False
    return True
