"""Test only the parts of two graphs that changed, and prove the rest.

`checking` is the entry point, and docs/design/regions.md explains the method. Throughout, `which`
is 0 for the graph before the pass and 1 for the graph after it. A position is the index of a node
in one graph, and a `Pair` holds one position in each.
"""
