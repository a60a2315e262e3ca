"""Arguments in, text out. Each command is a thin user of the client."""
