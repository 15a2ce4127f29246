"""`verify_ranks`: the graphs of all ranks, joined into one ordinary graph for the judge."""
