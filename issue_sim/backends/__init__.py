"""Playing a script: on SimPy, or on the real runtime."""
