"""Taking over an outbox table that a stock Debezium connector publishes. docs/adopting.md has the procedure."""
