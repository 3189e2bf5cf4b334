"""The polling publisher."""
