"""Evaluation of a detector or a predictions file on a dataset."""
