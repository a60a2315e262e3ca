"""The limits of associations and QOS."""
