"""Times and memory on whatever device is present. docs/speed.md has the results."""
