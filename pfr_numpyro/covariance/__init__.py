"""The factor model of a covariance matrix, under the multiplicative gamma process prior."""
