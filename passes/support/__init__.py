"""What the shipped passes share. None of it is used by the checks that judge them."""
