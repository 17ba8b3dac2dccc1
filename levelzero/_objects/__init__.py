"""Objects that own Level Zero's handles."""
