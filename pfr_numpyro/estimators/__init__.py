"""The scikit-learn surface: input checks, scaling and answers in the user's units."""
