"""`StatefulDataLoader`: batches that depend on their position alone, and exact resume."""
