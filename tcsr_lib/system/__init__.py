"""The machine: its speed, its files and its terminal."""
