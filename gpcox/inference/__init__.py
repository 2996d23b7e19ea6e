"""Conjugate gradients, MGVI, MAP and exact sampling, for any model with the `Problem` interface."""
