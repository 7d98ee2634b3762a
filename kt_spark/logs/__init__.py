"""Reading a log, whatever its shape, into batches of rows with one column for each role.

A role is what a column means, such as `student` or `correct`. The steps, in order:

    recognise     on the driver: list the files, and match their header to a format; gives a `Source`
    pieces        cut the files into pieces, and share those among tasks
    decode        in each task: a piece becomes batches with a column for each role
    source        applies the format's own rules and its `side_tables`, and hands the batches to `prepare`

They draw on three folders: `files/` for CSV, Parquet and the like, `formats/` for ASSISTments, DataShop and the
like, and `values/` for what a cell means.
"""
