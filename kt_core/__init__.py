"""What every stage shares: settings, table schemas, errors and the run folder."""
