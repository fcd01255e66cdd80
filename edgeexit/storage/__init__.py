"""The service's state directory: the SQLite log, event snapshots and collected images."""
