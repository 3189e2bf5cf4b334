"""The commands. They only parse and print."""
