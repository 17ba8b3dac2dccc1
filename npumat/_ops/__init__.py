"""The public operations: each checks its arguments, and hands the work to the engine."""
