"""What each GPU offers, as data."""
