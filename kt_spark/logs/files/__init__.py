"""Finding a log's files, and opening each kind of file as a `Container`: a header, and batches of columns."""
