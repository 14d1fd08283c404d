"""Extraction and caching of frozen backbone features."""
