"""Steps: what they ask of their job, how they wait for it, and their launch and end."""
