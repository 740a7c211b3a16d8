"""Notes the calls that a dataset makes on its images, in place of doing them."""
