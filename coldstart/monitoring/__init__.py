"""What scheduled runs need: windows of time, saved models, gates, comparisons between runs, and history."""
