"""Pseudo-labels, active learning, and masks from boxes."""
