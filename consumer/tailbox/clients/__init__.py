"""Clients for PostgreSQL, Kafka, tracing and HTTP probes. They know nothing of tailbox's tables."""
