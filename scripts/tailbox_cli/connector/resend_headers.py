"""The header that keeps a resend of old rows from reordering any consumer, known to tailbox or not.

With it, a consumer drops a record that is older than its start, and parks one as late if it has the overtaking event.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from uuid import UUID

import msgspec

from tailbox.clients.disk_map import DiskMap
from tailbox.clients.kafka import Brokers
from tailbox.clients.postgres import Connection
from tailbox.clients.scanning import Span, get_header, scan_records
from tailbox.codec.records import RESEND_HEADER, Resend
from tailbox.storage.outbox_history import read_commits

_LAST_EVENT = msgspec.msgpack.Decoder(tuple[tuple[int, int], UUID])


class ResendHeaders:
    def __init__(self, last_events: DiskMap) -> None:
        self._last_events = last_events  # by TYPE/ID: the commit position and id of the last event in Kafka

    def load(self, outbox: Connection, brokers: Brokers, prefix: str, spans: list[Span]) -> None:
        with closing(DiskMap()) as last_ids:
            for messages in scan_records(brokers, prefix, spans):
                page = {}
                for message in messages:
                    # An earlier resend is not in commit order with the records before it.
                    if not get_header(message, RESEND_HEADER):
                        aggregate_type = (message.topic() or "").rpartition(".")[2].encode()
                        with suppress(ValueError):
                            event_id = UUID((get_header(message, "id") or b"").decode())
                            page[b"%b/%b" % (aggregate_type, message.key() or b"")] = str(event_id)
                last_ids.update(page)
            for page in last_ids.iter_pages():
                commits = read_commits(outbox, prefix, list(page.values()))
                self._last_events.update(
                    {
                        key: msgspec.msgpack.encode((commits[id].position, id))
                        for key, id in page.items()
                        if id in commits
                    }
                )

    def build_value(self, row: tuple[Any, ...]) -> bytes:
        """For a row of `commit_batches.stream_page` with its commit time."""
        overtaken_by = None
        if (packed := self._last_events.get(b"%b/%b" % row[:2])) is not None:
            position, event_id = _LAST_EVENT.decode(packed)
            overtaken_by = event_id if row[-2:] < position else None
        return msgspec.json.encode(Resend(row[-3], overtaken_by))


@contextmanager
def open_resend_headers(outbox: Connection, brokers: Brokers, prefix: str) -> Iterator[ResendHeaders | None]:
    """Yields None if the topics have never had a record, so that nothing can have been overtaken or left out."""
    topics = brokers.describe_topics(brokers.list_topic_names(prefix)).values()
    spans = [
        (t.name, number, low, high) for t in topics for number, (low, high) in enumerate(brokers.get_watermarks(t))
    ]
    if not any(high for *_, high in spans):
        yield None
        return
    with closing(DiskMap()) as last_events:
        headers = ResendHeaders(last_events)
        headers.load(outbox, brokers, prefix, spans)
        yield headers
