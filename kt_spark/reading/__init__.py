"""From the files or tables that people have to one frame of text columns, named by their role."""
