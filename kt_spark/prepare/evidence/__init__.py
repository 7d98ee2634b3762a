"""What tasks find out about a log as they read it. Each kind of evidence adds up, from tasks to the whole log."""
