"""The fitted model beside its records, and what to say where they differ."""
