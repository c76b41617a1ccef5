"""Scorers, which evaluate a node with a number instead of sampled evaluator text."""
