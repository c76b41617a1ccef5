"""The procedurally generated datasets of the reasoning-gym library."""
