"""Starting or joining Ray, and running tasks on it. This is the only code that imports Ray."""
