"""Tables, progress bars and the live view."""
