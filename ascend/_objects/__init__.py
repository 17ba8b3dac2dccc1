"""Objects that own CANN's handles."""
