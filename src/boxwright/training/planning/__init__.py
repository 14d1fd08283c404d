"""Allocation of the time budget."""
