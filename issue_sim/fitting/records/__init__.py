"""Recorded runs of any engine, read into the one form that fitting works on."""
