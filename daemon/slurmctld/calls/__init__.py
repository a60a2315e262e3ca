"""The commands' calls, from the door to the last answer."""
