"""The stages of a run. Each checks its input, reuses what is finished, and records what it made."""
