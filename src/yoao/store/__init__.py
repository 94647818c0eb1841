"""What yoao keeps on disk."""
