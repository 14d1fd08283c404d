"""Converting detectors from other libraries to Boxwright models. Only `huggingface` needs PyTorch."""
