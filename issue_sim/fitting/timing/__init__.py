"""What an engine, a crowded port and a batch add to the work's own time."""
