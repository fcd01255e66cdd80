"""Provisioning an SD card, installing the service, and diagnosing an installation."""
