"""The `decode` option: record what is done to images, plan it by batch, and run the plan.

This file imports nothing, since importing torchvision takes seconds.
"""
