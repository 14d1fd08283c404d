"""Layer summaries, receptive fields and fully convolutional conversion."""
