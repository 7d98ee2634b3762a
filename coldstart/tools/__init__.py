"""The commands that make no run folder: inspect, simulate, mastery and examples."""
