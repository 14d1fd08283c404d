"""Running a model on images, without PyTorch."""
