"""Tables of points, as trackers and spreadsheets write them."""
