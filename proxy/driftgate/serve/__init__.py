"""`driftgate serve`: the processes that relay live traffic, audit a sample of it, and show the verdict."""
