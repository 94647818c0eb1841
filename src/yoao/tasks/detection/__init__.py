"""Attacks on object detectors. A detector under a goal is a classifier with two classes."""
