"""Says whether local regression suits the data."""
