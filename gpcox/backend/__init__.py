"""Arrays, threads, devices and linear maps: one formula serves NumPy and JAX."""
