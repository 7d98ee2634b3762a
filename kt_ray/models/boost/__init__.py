"""Gradient-boosted trees. `model` fits them, on the `features` of each question and each student's `history`."""
