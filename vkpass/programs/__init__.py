"""Small programs that show a fault: making, shrinking and printing them."""
