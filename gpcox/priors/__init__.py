"""Priors as transforms of a standard normal, and the table of a model's parameters."""
