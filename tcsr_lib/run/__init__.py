"""A run from outside: its flags, session, stages, clock and scores."""
