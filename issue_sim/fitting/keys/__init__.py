"""The model's keys, each from what the records show."""
