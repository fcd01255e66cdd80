"""The lifecycle of the service's model: loading, tuning, swapping and rolling back."""
