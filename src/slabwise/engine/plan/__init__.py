"""Decides how a pass is cut into regions and tasks, within the memory budget."""
