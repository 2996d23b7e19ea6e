"""Events that trigger events: their response, what the past adds to the rate, and its likelihood."""
