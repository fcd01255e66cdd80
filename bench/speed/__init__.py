"""The speed comparison of edgeexit with static models."""
