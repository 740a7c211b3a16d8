"""Image files, and the libraries that decode them."""
