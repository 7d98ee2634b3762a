"""What a Ray task is, and what it does: read its responses, fit, predict, and write files. None of it imports Ray."""
