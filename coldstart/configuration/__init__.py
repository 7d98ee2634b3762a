"""From a config file, flags and keywords to checked settings, and from a model's name to the model."""
