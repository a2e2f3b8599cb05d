"""Runs plans, on threads or on a cluster."""
