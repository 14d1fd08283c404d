"""Batch loaders and augmentation."""
