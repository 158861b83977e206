"""What is computed from draws, and the file that holds them."""
