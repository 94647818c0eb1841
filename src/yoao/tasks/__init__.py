"""What a model is for: how its output is read, and what counts as fooling it."""
