"""The only code that knows a model's classes and attribute names."""
