"""The drill's consumer with one safeguard switched off, to show that the checker notices."""

from drill.bank import consumer
from tailbox.consumer.sources.kafka import KafkaSource
from tailbox.storage import blocked_aggregates, processed_events
from tailbox.storage.gaps import TopicOffsets


def disable_claim():
    send_claims = processed_events.send_claims
    processed_events.send_claims = lambda db, _, now: send_claims(db, {"applied": []}, now)


def disable_parked_order():
    blocked_aggregates.lock_blocked = lambda *_: set()


def disable_gap_check():
    TopicOffsets.gap = None
    load_offsets = KafkaSource.load_offsets

    def skip_expired_offsets(self, db):
        return {key: max(offset, self._stored[key].low) for key, offset in load_offsets(self, db).items()}

    KafkaSource.load_offsets = skip_expired_offsets


def __getattr__(name):
    if not name.startswith("no_"):
        raise AttributeError(name)
    globals()[name.replace("no_", "disable_", 1)]()
    return consumer
