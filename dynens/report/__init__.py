"""Renders results as a terminal table, an HTML page or a CSV file."""
