"""Queued writes, and the ways to send them in bulk."""
