"""Which runs make one workload, and which of their ops make one op of the model."""
