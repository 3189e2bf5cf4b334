"""An order service that emits events, consumes them and emits follow-up events, in one process."""
