"""All SQL on tailbox's tables, with one module for each table."""
