"""The inference engines. Each is imported only when a graph is loaded on it."""
