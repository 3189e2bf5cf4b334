"""tailbox.requests: each request key with its input's fingerprint and its reply."""

from datetime import datetime

from tailbox.clients.postgres import Connection
lazy from tailbox.storage.pruning import delete_by_page

# The reply of a key whose command raised in a transaction that was committed anyway.
FAILED_REPLY = ""

# These two run on the application's connection, through any driver.
# A concurrent repeat waits here until the first request commits or rolls back. The no-op update returns the stored
# row in the same statement, so a prune cannot come between a conflict and a read.
CLAIM_KEY = f"""
    INSERT INTO tailbox.requests AS r (key, fingerprint) VALUES (%(key)s, %(fingerprint)s)
    ON CONFLICT (key) DO UPDATE SET reply = coalesce(r.reply, '{FAILED_REPLY}')
    RETURNING encode(fingerprint, 'hex'), reply
"""
STORE_REPLY = "UPDATE tailbox.requests SET reply = %(reply)s WHERE key = %(key)s"


def delete_expired(connection: Connection, before: datetime) -> int:
    """Delete the keys that were created before `before`, and return how many."""
    return delete_by_page(connection, "requests", "created_at < %(before)s", {"before": before})
