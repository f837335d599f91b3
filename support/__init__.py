"""Private plumbing that the commands share."""
