"""The sources of records, behind one protocol."""
