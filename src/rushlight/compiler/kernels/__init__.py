"""The loops that compute a tensor. `choice` picks one kind for each."""
