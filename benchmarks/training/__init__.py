"""Training speed, beside stock PyTorch and Transformers."""
