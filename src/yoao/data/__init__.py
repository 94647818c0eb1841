"""Data sets as streams of samples."""
