"""The PyTorch models. Each has its settings in one file and its network in another, so torch loads only when needed."""
