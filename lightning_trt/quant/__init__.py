"""Number formats, and activation and weight quantizers. Independent of any model."""
