"""Metrics that are functions of a reply and the row that it answers."""
