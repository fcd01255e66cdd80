"""The soak test: a long run of the service, while each of its dependencies fails and recovers."""
