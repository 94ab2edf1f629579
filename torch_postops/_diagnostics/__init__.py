"""What the package tells about its own work."""
