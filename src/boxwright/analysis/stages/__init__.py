"""The stages of a prediction, for the page of `inspect`."""
