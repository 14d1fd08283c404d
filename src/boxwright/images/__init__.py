"""Decoding still images and video, transforming them into network input, and drawing on them."""
