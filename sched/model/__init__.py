"""The records that the core keeps, takes and returns. They are also what is stored and sent."""
