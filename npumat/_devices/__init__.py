"""Device names, the choice among them, and the one way into each backend."""
