"""Models by name, with their preprocessing."""
