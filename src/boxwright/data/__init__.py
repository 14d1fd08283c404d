"""Datasets: reading, validating, splitting and writing labeled images."""
