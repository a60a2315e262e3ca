"""Makes room for a job by evicting or suspending others."""
