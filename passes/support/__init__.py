"""Code that the shipped passes share. The checks that judge them use none of it."""
