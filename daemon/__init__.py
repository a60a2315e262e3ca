"""Every effect: the controller, the node daemon and the step supervisor."""
