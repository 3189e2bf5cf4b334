"""The `tailbox` command."""
