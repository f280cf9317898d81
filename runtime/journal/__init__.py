"""Recording the steps of a turn or a keyed run, and replaying them."""
