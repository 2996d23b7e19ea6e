"""`CoxProcess`: terms and observations joined, laid on a grid, fitted, or shown to NumPyro."""
