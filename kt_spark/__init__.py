"""The Spark stages: read logs, number opportunities, aggregate metrics.

Spark schedules the tasks, shuffles and retries. Inside a task the rows are Arrow and NumPy columns, and
they cross the shuffle in blocks, which is about ten times as fast as the same steps in Spark SQL.
"""
