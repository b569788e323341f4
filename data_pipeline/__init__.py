"""From sensor files to training batches, in NumPy."""
