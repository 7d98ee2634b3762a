"""What one cell means: the spellings of ids, skills, outcomes and times."""
