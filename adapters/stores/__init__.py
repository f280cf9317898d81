"""The databases that implement the runtime's store interface."""
