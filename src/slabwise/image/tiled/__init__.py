"""The user's own functions and models, on tiles, frames and windows."""
