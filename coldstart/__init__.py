"""Judge knowledge-tracing models by practice opportunity."""
