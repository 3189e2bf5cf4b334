"""One batch of events in one transaction."""
