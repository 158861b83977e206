"""What is read from X before sampling: the number of factors, the noise floor and small groups."""
