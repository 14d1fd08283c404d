"""Detection metrics: predictions compared with the ground truth."""
