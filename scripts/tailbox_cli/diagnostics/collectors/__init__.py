"""Read-only queries of each server."""
