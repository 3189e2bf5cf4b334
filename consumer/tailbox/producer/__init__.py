"""Emitting events in the application's transaction."""
