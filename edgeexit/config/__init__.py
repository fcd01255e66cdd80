"""The config file: its schema (`settings`), reading it (`loader`) and changing it (`editor`)."""
