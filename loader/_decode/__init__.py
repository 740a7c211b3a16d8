"""The decode stage: a torchvision transform as a plan, and DALI to carry it out."""
