"""The OpenMetrics endpoints. Nothing here is imported until they are switched on."""
