"""Sequence the stages, from the first recorded step to the report. Does not import Lightning."""
