"""Whether the connector may have skipped events. `prune` deletes nothing that it published while this holds."""

from tailbox.storage.outbox import Outbox
from tailbox_cli.connector.rest_client import Connector


def find_publisher_gap(outbox: Outbox, connector: Connector | None) -> str | None:
    """The cause of a gap between the outbox and Kafka, or None. Read `outbox` before `connector`."""
    publisher, slot = outbox.publisher, outbox.slot
    if outbox.gap or publisher.mode != "connector" or publisher.pending_step or not slot or not connector:
        return outbox.gap
    # confirmed_flush_lsn exceeds the LSN in Connect's offset store only if the slot was recreated.
    if (slot.confirmed_lsn or 0) > max(connector.offset_lsn or 0, publisher.slot_start_lsn or 0):
        return "the slot is ahead of the connector's stored offset: it was recreated, or the offset was deleted"
    return None
