"""The command implementations."""
