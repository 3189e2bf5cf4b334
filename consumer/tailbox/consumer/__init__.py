"""Applying events exactly once, in order per aggregate."""
