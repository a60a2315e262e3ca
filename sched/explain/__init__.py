"""Why a job or step waits, and what would start it."""
