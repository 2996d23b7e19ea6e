"""The grid, the terms of the log rate, the map from cells to bins, and the likelihoods."""
