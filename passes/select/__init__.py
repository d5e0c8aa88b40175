"""Instructions for copies and dots, and the roles that issue them."""
