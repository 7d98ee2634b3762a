"""The Spark stages: read logs, number opportunities, aggregate metrics."""
