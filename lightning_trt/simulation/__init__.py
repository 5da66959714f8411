"""Apply a plan and its quantizers to a model, without modifying the model."""
