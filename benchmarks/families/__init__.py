"""Memory and agreement across many families of models, each small, and with its loss."""
