"""Metrics with intervals, from the `predictions` table alone."""
