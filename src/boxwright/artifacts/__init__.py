"""The model format: the card, the model file and pretrained weights."""
