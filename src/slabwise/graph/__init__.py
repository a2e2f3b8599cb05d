"""The nodes of an expression, and how one region is pulled through them."""
