"""Building blocks in PyTorch, shared by the detector families."""
