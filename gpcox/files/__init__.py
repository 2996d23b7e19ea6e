"""Files: the saved form of a fit, and writing that loses nothing."""
