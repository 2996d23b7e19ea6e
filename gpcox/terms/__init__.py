"""The terms that add up to the log rate, one file for each kind."""
