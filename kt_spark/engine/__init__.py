"""Starting or borrowing Spark, and moving blocks of rows through it. This is the only code that imports PySpark."""
