"""Events, counts, windows, dates and units: checked once, in NumPy."""
