"""Jobs from files to files: running, publishing and scheduling them."""
