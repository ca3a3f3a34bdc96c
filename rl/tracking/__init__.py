"""Logs commands to MLflow. Without a tracking URI, nothing here imports it or contacts anything."""
