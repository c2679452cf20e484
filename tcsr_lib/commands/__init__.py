"""Links to the three commands, so that they are installed under no generic name."""
