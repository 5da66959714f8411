"""Run engines, alone or inside a model. Only the latter imports torch."""
