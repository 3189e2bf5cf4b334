"""A fault test of the whole path. See docs/guarantees.md."""
