"""Statistics, tables, charts and pictures."""
