"""Multi-object tracking, and counting across lines and in zones."""
