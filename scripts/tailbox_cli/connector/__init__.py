"""The Debezium connector: its configuration, slot and lifecycle."""
