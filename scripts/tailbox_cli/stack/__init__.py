"""The local stack: PostgreSQL, Kafka and Kafka Connect, in containers or natively."""
