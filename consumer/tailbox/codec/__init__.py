"""The record format and payload JSON. No I/O."""
