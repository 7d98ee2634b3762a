"""Bayesian Knowledge Tracing. `model` predicts, `search` finds the parameters, and `tree` computes their loss."""
