"""The commands and webhooks that `[[on_event]]` runs for each event."""
