"""Replications of a model, and the statistics taken from them."""
