"""Selective search: class-agnostic object proposals that need no training."""
