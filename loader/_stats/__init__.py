"""How a loader explains itself: its stages, and where its time went."""
