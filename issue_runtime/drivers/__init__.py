"""Jobs and timers on asyncio, on Trio, or with no loop. Nothing here knows of runs."""
