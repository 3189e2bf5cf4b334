"""The part of the worker's loop that runs before any live record: noticing, staging and leasing a backfill."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from tailbox.consumer.new_handlers import IgnoredEventStager
from tailbox.consumer.sources.backfill import BackfillSource
from tailbox.storage import backfills
from tailbox.storage.consumer_connection import ConsumerConnection

log = logging.getLogger("tailbox")

# Only for promptness: the fence of a live batch fails as soon as a backfill exists.
_CHECK_INTERVAL_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


class BackfillRunner:
    def __init__(self, source: BackfillSource, stager: IgnoredEventStager, handled_types: Collection[str]) -> None:
        self.source = source
        self.is_active = False  # the consumer has a backfill, whichever process applies it
        self._stager = stager
        self._handled_types = handled_types
        self._has_staged_ignored_events = False
        self._check_due_at = self._log_due_at = 0.0

    def update(
        self, db: ConsumerConnection, watch: Callable[[], AbstractContextManager[object]], *, must_check: bool
    ) -> bool:
        """Return `is_active`, and fill the source's queue if this process applies the backfill.

        `watch` puts a deadline on the connection. Staging has none, since it takes as long as it has records to read.
        """
        if not self._has_staged_ignored_events and not self.is_active:
            self._has_staged_ignored_events = self._stager.stage(db, self._handled_types)
        elif not (self.is_active or must_check or time.monotonic() >= self._check_due_at):
            return False
        self._check_due_at = time.monotonic() + _CHECK_INTERVAL_SECONDS
        with watch():
            backfill = backfills.read_backfill(db)
            if backfill or self.is_active:
                self.source.load(db)
        if backfill is None:
            if self.is_active:
                self.is_active, self._log_due_at = False, 0.0
                log.info("The backfill is finished; reading Kafka")
                return self.update(db, watch, must_check=False)
            return False
        self.is_active = True
        if time.monotonic() >= self._log_due_at:
            self._log_due_at = time.monotonic() + _LOG_INTERVAL_SECONDS
            log.info("Backfill of %s: %d of %d done", backfill.description, backfill.next_index, backfill.record_count)
        return True
