"""Recorded runs, from any source, and their replay."""
