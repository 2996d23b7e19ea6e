"""From the rate to the data: bins, observation models and likelihoods."""
