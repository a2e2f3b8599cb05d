"""Lets xarray compute on the engine.

xarray imports the entry points for all of its users, so those modules import the engine late.
"""
