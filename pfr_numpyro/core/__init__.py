"""What the model families share: random numbers, common updates and the low-rank normal."""
