"""What has changed, for those who follow the cluster."""
