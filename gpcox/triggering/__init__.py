"""Events that trigger events: their response, what the past adds, and the likelihood."""
