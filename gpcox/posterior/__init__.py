"""Draws from a fit, the questions they answer, checks, ArviZ and storage."""
