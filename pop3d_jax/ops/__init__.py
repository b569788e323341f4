"""Sampling operations on arrays, without parameters."""
