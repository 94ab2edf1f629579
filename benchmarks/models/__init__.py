"""The networks and layers that several subjects, and some tests, share."""
