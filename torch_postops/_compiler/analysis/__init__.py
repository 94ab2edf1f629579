"""What the rules must know: effects, lifetimes, and where a last bit matters."""
