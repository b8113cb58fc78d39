"""One small file for each framework or shell that users plug torchward into."""
