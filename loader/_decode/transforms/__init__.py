"""The steps of a torchvision transform, and how each is recorded."""
