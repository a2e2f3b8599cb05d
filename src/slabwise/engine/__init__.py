"""Planning work within the budget, running it on threads, and saving."""
