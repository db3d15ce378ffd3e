"""One scheduler for each event loop, and the ports that are bound to it while they are busy."""
