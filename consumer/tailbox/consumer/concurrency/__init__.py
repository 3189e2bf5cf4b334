"""Overlapping the handlers of different aggregates. docs/internals.md explains how."""
