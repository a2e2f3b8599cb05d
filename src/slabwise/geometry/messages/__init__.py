"""What every layer needs to word its errors and warnings."""
