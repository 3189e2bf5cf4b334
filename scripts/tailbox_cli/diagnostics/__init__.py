"""Read-only collectors, and pure checks that turn a snapshot into findings."""
