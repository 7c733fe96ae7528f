"""Delta and Iceberg tables. Their libraries are imported only to read a log, on the client."""
