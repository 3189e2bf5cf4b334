"""Request keys: a command and its events happen once, however often the request arrives."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeForm, overload

from tailbox.codec import payloads
from tailbox.codec.payload_types import decoder_for
from tailbox.errors import RequestConflict
from tailbox.producer import drivers
from tailbox.producer.drivers.base import Rows
from tailbox.producer.validation import validate_name
from tailbox.storage.request_keys import CLAIM_KEY, FAILED_REPLY, STORE_REPLY


class _Request:
    """The parameters of the two statements, and the interpretation of the first one's result."""

    def __init__(self, key: str, request: Any) -> None:
        self._key = validate_name("key", key)
        self._fingerprints = [hashlib.sha256(form).digest() for form in payloads.encode_canonical_forms(request)]
        self.claim_parameters = {"key": self._key, "fingerprint": self._fingerprints[0]}

    def get_stored_reply(self, claim_rows: Rows) -> str | None:
        """Return the first request's reply, or None if this is the first request."""
        fingerprint: str = claim_rows[0][0]
        reply: str | None = claim_rows[0][1]
        if bytes.fromhex(fingerprint) not in self._fingerprints:
            raise RequestConflict(f"The request key {self._key!r} was used with different input. Use a new key.")
        if reply == FAILED_REPLY:
            raise RequestConflict(
                f"The command for request key {self._key!r} failed, yet its transaction was committed. "
                "Roll back when the command raises, and use a new key."
            )
        return reply

    def build_store_parameters(self, reply: str) -> dict[str, str]:
        return {"key": self._key, "reply": reply}


@overload
def once[R](connection: Any, key: str, request: Any, command: Callable[[], Any], *, reply_type: TypeForm[R]) -> R: ...
@overload
def once(connection: Any, key: str, request: Any, command: Callable[[], Any]) -> Any: ...
def once(connection: Any, key: str, request: Any, command: Callable[[], Any], *, reply_type: Any = Any) -> Any:
    """Run `command` in the connection's transaction, unless `key` already has a reply.

    The first call and every repeat return the same: the reply, passed through JSON as `reply_type`.
    """
    decode, pending = decoder_for(reply_type), _Request(key, request)
    reply = pending.get_stored_reply(drivers.execute(connection, CLAIM_KEY, pending.claim_parameters, fetch=True))
    if reply is None:
        reply = payloads.to_json(command(), "reply").decode()
        drivers.execute(connection, STORE_REPLY, pending.build_store_parameters(reply))
    return decode(reply.encode())


@overload
async def aonce[R](
    connection: Any, key: str, request: Any, command: Callable[[], Awaitable[Any]], *, reply_type: TypeForm[R]
) -> R: ...
@overload
async def aonce(connection: Any, key: str, request: Any, command: Callable[[], Awaitable[Any]]) -> Any: ...
async def aonce(
    connection: Any, key: str, request: Any, command: Callable[[], Awaitable[Any]], *, reply_type: Any = Any
) -> Any:
    """`once` for an asynchronous connection."""
    decode, pending = decoder_for(reply_type), _Request(key, request)
    claim_rows = await drivers.aexecute(connection, CLAIM_KEY, pending.claim_parameters, fetch=True)
    reply = pending.get_stored_reply(claim_rows)
    if reply is None:
        reply = payloads.to_json(await command(), "reply").decode()
        await drivers.aexecute(connection, STORE_REPLY, pending.build_store_parameters(reply))
    return decode(reply.encode())
