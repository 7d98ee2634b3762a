"""Knowledge-tracing models. Nothing here needs Spark, Ray or pydantic."""
