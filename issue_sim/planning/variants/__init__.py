"""Which of several changes to a model is better, each played on the same draws."""
